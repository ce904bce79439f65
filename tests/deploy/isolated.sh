#!/bin/sh
# Runs a command as the root of a network of its own, which reaches nothing else.
PATH="$PATH:/usr/sbin:/sbin" exec unshare --map-root-user --net --pid --mount-proc --kill-child "$@"
