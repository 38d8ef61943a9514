#!/bin/sh
# The browser tests never skip, so get the browsers where that needs no questions, and say what to do elsewhere.
set -eu
has() {
  for name in "$@"; do
    command -v "$name" >/dev/null && return 0
  done
  return 1
}
missing=""
has "${CHROMIUM:-chromium}" chromium-browser google-chrome || missing="chromium"
has "${FIREFOX:-firefox-esr}" firefox || missing="$missing firefox-esr"
[ -z "$missing" ] && exit 0
if [ "$(id -u)" = 0 ] && has apt-get; then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing fonts-dejavu-core >/dev/null
else
  echo "The tests need Chromium or Chrome, and Firefox. Install $missing, or set CHROMIUM and FIREFOX to their paths." >&2
  exit 1
fi
