#!/bin/bash
awk '$2 == "ERROR" { count[$3]++ } END { for (name in count) print name, count[name] }' service.log |
    sort -k2,2nr > errors.txt
