FROM python:3.12-slim
RUN useradd --create-home writer
WORKDIR /home/writer
