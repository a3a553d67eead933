#!/bin/bash
mkdir site && printf ready > site/status
nohup python3 -m http.server 8080 --bind 127.0.0.1 --directory site > /dev/null 2>&1 &
