#!/bin/bash
if [ "$(python3 /app/balance.py < /tests/entries.txt)" = "$(cat /tests/expected.txt)" ]; then reward=1; else reward=0; fi
echo $reward > /logs/verifier/reward.txt
