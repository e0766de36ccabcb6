apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: kuryrportpools.openstack.org
  annotations:
    kuryr.openstack.org/revision: "4"
spec:
  group: openstack.org
  scope: Cluster
  names: {kind: KuryrPortPool, plural: kuryrportpools, singular: kuryrportpool, shortNames: [kpp]}
  versions:
    - name: v1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Node, type: string, jsonPath: .spec.nodeName}
        - {name: Ready, type: integer, jsonPath: .status.ready}
        - {name: Wanted, type: integer, jsonPath: .status.wanted}
        - {name: In use, type: integer, jsonPath: .status.inUse}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Unchecked, type: integer, priority: 1, jsonPath: .status.unchecked}
        - {name: Network, type: string, priority: 1, jsonPath: .spec.network.name}
        - {name: Trouble, type: string, priority: 1, jsonPath: .status.trouble}
      schema:
        openAPIV3Schema:
          description: >-
            A pool of interchangeable Neutron ports that are kept plugged on one node, so that pods can start on them.
          type: object
          properties:
            spec:
              description: kuryr-controller writes all of the spec except request.
              type: object
              required: [nodeName]
              properties:
                nodeName: {type: string}
                neutronHost: {type: string}
                backend: {type: string}
                parent:
                  description: On a nested node, this is the VM's port, whose trunk holds the pool's ports.
                  type: object
                  properties:
                    port: {type: string}
                    mac: {type: string}
                    network: {type: string}
                settings:
                  description: A digest of the options that were used to look up the network.
                  type: string
                network:
                  description: The project, network, subnets and security groups of every port.
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                  x-kubernetes-map-type: atomic
                request:
                  description: The request that kuryrctl pool fill or kuryrctl pool drain has made.
                  type: object
                  required: [until]
                  properties:
                    until: {type: string, format: date-time}
                    total:
                      description: Keep this many ports, including those that are in use.
                      type: integer
                      minimum: 0
                      maximum: 100000
                    drain:
                      description: Keep no idle port.
                      type: boolean
                offer:
                  description: >-
                    The pods to which kuryr-daemon may give the pool's ports by itself. Without this, only
                    kuryr-controller gives them out.
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                  x-kubernetes-map-type: atomic
                  properties:
                    namespaceUid:
                      description: The pod's namespace must have this UID.
                      type: string
                    projects:
                      description: The project annotation of the pod's namespace must have one of these values.
                      type: array
                      items: {type: string}
                    groups:
                      description: >-
                        The security groups that NetworkPolicies must give the pod, each with the generation of its
                        policy.
                      type: object
                      additionalProperties: {type: integer}
                    ignoresPolicies:
                      description: NetworkPolicies are not enforced, so they do not affect which port a pod gets.
                      type: boolean
                ports:
                  description: All ports of the pool, idle or in use, keyed by port id.
                  type: object
                  x-kubernetes-map-type: atomic
                  additionalProperties:
                    type: object
                    required: [generation, mac, addresses]
                    properties:
                      generation:
                        description: This is raised each time that the port must be plugged again or retired.
                        type: integer
                        minimum: 1
                      mac: {type: string}
                      addresses: {type: array, items: {type: string}}
                      bridge:
                        description: >-
                          The port is a veth on this bridge. Each port has exactly one of bridge, hybrid, vhostUser and
                          vlan.
                        type: string
                      hybrid:
                        description: The port is on this bridge, with the hybrid plug.
                        type: string
                      vhostUser:
                        type: object
                        properties:
                          bridge: {type: string}
                          mode: {type: string, enum: [client, server]}
                      vlan:
                        description: The port is a subport of the trunk, with this VLAN id.
                        type: integer
                        minimum: 1
                        maximum: 4094
                      filtered: {type: boolean}
                      active:
                        description: Neutron has reported the port as ACTIVE. This is used only without OVN.
                        type: boolean
                      lastNamespace:
                        description: >-
                          A pod of this namespace has used the port since it was last compared with Neutron. The value
                          is empty if the namespace is unknown.
                        type: string
                      member:
                        description: A load balancer may still have the address as a member, so no new pod gets it.
                        type: boolean
                      retire: {type: boolean}
                      keptFor:
                        description: >-
                          The UID of a pod that runs on this retiring port, and may use it again if its sandbox is
                          recreated.
                        type: string
            status:
              type: object
              properties:
                ports:
                  description: >-
                    The generation of each port that kuryr-daemon has plugged or, if the port is retiring, unplugged.
                    Written by kuryr-daemon.
                  type: object
                  x-kubernetes-map-type: atomic
                  additionalProperties: {type: integer, minimum: 1}
                refused:
                  description: >-
                    For each pod UID, the port that kuryr-daemon refuses to give to that pod. Written by kuryr-daemon.
                  type: object
                  x-kubernetes-map-type: atomic
                  additionalProperties:
                    type: object
                    properties:
                      port: {type: string}
                      generation: {type: integer}
                claims:
                  description: >-
                    For each pod UID, the port that kuryr-daemon has given to that pod. An entry may be gone once the
                    pod's KuryrPort names the port. Written by kuryr-daemon.
                  type: object
                  x-kubernetes-map-type: atomic
                  additionalProperties:
                    type: object
                    properties:
                      namespace: {type: string}
                      name: {type: string}
                      port: {type: string}
                      generation: {type: integer}
                ready:
                  description: The number of idle ports that any pod can take.
                  type: integer
                  minimum: 0
                unchecked:
                  description: >-
                    The number of idle ports that only their last pod's namespace can use, until they have been compared
                    with Neutron.
                  type: integer
                  minimum: 0
                wanted: {type: integer, minimum: 0}
                inUse: {type: integer, minimum: 0}
                ending:
                  description: The pool gives out no more ports, and is deleted when its last pod has ended.
                  type: boolean
                trouble:
                  description: The reason why the pool cannot grow or shrink at the moment.
                  type: string
