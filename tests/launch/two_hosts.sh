#!/usr/bin/env bash
# two_hosts.sh FOLDER COMMAND...: runs `COMMAND 0` and `COMMAND 1` on two hosts that only a cable joins.
# Start it in new user, network, mount and UTS namespaces, which become host 0.
# As on Debian, each host's own name is a loopback address.
set -euo pipefail
folder=$1
shift

become() {  # NUMBER: of this host
  ip link set lo up
  ip address add "192.0.2.$(($1 + 1))/24" dev "cable$1"
  ip link set "cable$1" up
  hostname "node$1"
  printf '127.0.0.1 localhost\n127.0.1.1 node%d\n192.0.2.%d node%d\n' "$1" $((2 - $1)) $((1 - $1)) >"$folder/hosts$1"
  mount --bind "$folder/hosts$1" /etc/hosts
}

second_host() {
  ip link add cable1 type veth peer name cable0 netns "$first"
  become 1
  echo >"$folder/plugged"
  read -r -t 60 <>"$folder/connected" # the cable goes with this host, so it must not end before the other has its end
  "$@" 1
}

export folder first=$$
export -f become second_host
mkfifo "$folder/plugged" "$folder/connected"
unshare --net --mount --uts bash -euc 'second_host "$@"' second_host "$@" &
read -r -t 60 <>"$folder/plugged"
become 0
echo >"$folder/connected"
"$@" 0
wait $!
