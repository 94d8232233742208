#!/usr/bin/env bash
# Serves a two-rank artifact across two network namespaces of its own, and then cuts the link.
# It needs root and iproute2, so `make test` leaves it out: tests/runtime/parallel/namespaces.sh ARTIFACT
set -euo pipefail
python=${PYTHON:-.venv/bin/python}
a=tvmstack-a-$$ b=tvmstack-b-$$
clean() {
    for space in $a $b; do
        ip netns pids $space | xargs -r kill -9
        ip netns delete $space
    done
}
ip netns add $a
ip netns add $b
trap clean EXIT
ip link add link0 netns $a type veth peer name link1 netns $b

node=0
for space in $a $b; do
    ip -n $space address add 10.77.0.$((node + 1))/24 dev link$node
    ip -n $space link set link$node up
    ip -n $space link set lo up
    ip netns exec $space "$python" -m torch.distributed.run --nnodes 2 --node-rank $node --nproc-per-node 1 \
        --master-addr 10.77.0.1 --master-port 29500 -m tvm_stack serve "$1" --threads 1 &
    node=$((node + 1))
done

call() { ip netns exec $a curl --silent --noproxy '*' --max-time 60 "http://127.0.0.1:8000$1" "${@:2}"; }
ask() { call /v1/completions --data '{"model": "any", "prompt": "A compiler is", "temperature": 0, "max_tokens": 24}'; }
call /health --retry 120 --retry-delay 1 --retry-connrefused --fail
echo; ask; echo
for space in $a $b; do ip netns exec $space ss --listening --tcp --numeric --no-header; done

ip -n $b link set link1 down
cut=$SECONDS
ask
echo; echo "That failed $((SECONDS - cut)) s after the cut. Health: $(call /health --output /dev/null --write-out '%{http_code}')"
wait || true
left=$(ip netns pids $a; ip netns pids $b)
echo "Processes left after $((SECONDS - cut)) s: ${left:-none}"
