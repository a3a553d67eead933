#!/bin/bash
notes=/home/writer/$NOTES_NAME
content=0 private=0
[ "$(cat "$notes")" = writer ] && content=1
[[ "$(stat -c '%U %a' "$notes")" == "writer "?00 ]] && private=1
printf '{"reward": %d, "content": %d, "private": %d}' $((content * private)) $content $private \
    > /logs/verifier/reward.json
