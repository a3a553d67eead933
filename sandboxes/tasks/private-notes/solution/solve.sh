#!/bin/bash
umask 077
whoami > ~/"$NOTES_NAME"
