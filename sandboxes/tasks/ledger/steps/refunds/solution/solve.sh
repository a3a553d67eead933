#!/bin/bash
sed -i 's/"cost": -1/&, "refund": -1/' balance.py
