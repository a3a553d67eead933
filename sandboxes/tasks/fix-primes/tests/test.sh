#!/bin/bash
if python3 -I /tests/suite.py | grep -qx 'all passed'; then reward=1; else reward=0; fi
echo $reward > /logs/verifier/reward.txt
