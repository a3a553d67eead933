#!/bin/bash
if cmp /app/sorted.csv /tests/expected.csv; then reward=1; else reward=0; fi
echo $reward > /logs/verifier/reward.txt
