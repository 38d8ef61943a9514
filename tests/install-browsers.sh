#!/bin/sh
# The browser tests never skip, so get Chromium where that needs no questions, and say what to do elsewhere.
set -eu
[ -n "${CHROMIUM:-}" ] && exit 0
for name in chromium chromium-browser google-chrome; do
  command -v "$name" >/dev/null && exit 0
done
if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends chromium fonts-dejavu-core >/dev/null
else
  echo "The tests need Chromium or Chrome: install it, or set CHROMIUM to its path." >&2
  exit 1
fi
