#!/bin/bash
cat > balance.py << 'END'
import sys

SIGNS = {"sale": 1, "cost": -1}
print(sum(SIGNS[kind] * int(cents) for kind, cents in map(str.split, sys.stdin)))
END
