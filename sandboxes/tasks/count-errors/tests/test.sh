#!/bin/bash
if [ "$(cat /app/errors.txt)" = $'queue 3\nbilling 1' ]; then reward=1; else reward=0; fi
echo $reward > /logs/verifier/reward.txt
