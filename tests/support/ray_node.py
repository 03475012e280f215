"""`ray start`, without the two probes of other machines that its flags can't switch off."""

import sys

from ray._private import node, ray_constants, services
from ray.scripts import scripts

if __name__ == "__main__":
    # Even with no dashboard and no usage statistics, this process asks three clouds for their metadata.
    node.Node.start_api_server = lambda *_, **__: None
    # The variable that stops Ray's other processes from probing for their address also forbids a second node.
    ray_constants.ENABLE_RAY_CLUSTER = True
    services.node_ip_address_from_perspective = lambda _: sys.argv[sys.argv.index("--node-ip-address") + 1]
    scripts.main()
