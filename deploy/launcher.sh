#!/bin/sh
# Starts Sheaf, and tells its libraries where the certificates and the terminals' descriptions are.
root="$(dirname "$(dirname "$(readlink -f "$0")")")"
export SSL_CERT_FILE="${SSL_CERT_FILE:-${CURL_CA_BUNDLE:-$root/share/cacert.pem}}"
export TERMINFO_DIRS="$root/share/terminfo"
exec "$root/libexec/sheaf" "$@"
