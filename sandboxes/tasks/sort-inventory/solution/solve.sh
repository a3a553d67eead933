#!/bin/bash
{ head -n 1 inventory.csv; tail -n +2 inventory.csv | sort -t, -k2,2n; } > sorted.csv
