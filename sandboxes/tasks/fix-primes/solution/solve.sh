#!/bin/bash
sed -i 's/isqrt(number))/isqrt(number) + 1)/' primes.py
