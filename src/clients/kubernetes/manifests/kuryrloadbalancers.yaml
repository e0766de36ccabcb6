apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: kuryrloadbalancers.openstack.org
  annotations:
    kuryr.openstack.org/revision: "3"
spec:
  group: openstack.org
  scope: Namespaced
  names: {kind: KuryrLoadBalancer, plural: kuryrloadbalancers, singular: kuryrloadbalancer, shortNames: [klb]}
  versions:
    - name: v1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: PROJECT-ID, type: string, jsonPath: .spec.project_id}
        - {name: Load balancer, type: string, jsonPath: .status.loadbalancer.id}
        - {name: Settled, type: string, priority: 1, jsonPath: .status.settled.octavia}
        - {name: Notices, type: string, priority: 1, jsonPath: .status.notices}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: The Octavia load balancer of the Service with the same name. Written by kuryr-controller.
          type: object
          properties:
            spec:
              type: object
              properties:
                ip: {type: string}
                lb_ip: {type: string}
                type: {type: string}
                provider: {type: string}
                project_id: {type: string}
                subnet_id: {type: string}
                security_groups_ids: {type: array, items: {type: string}}
                timeout_client_data: {type: integer}
                timeout_member_data: {type: integer}
                ports:
                  type: array
                  items:
                    type: object
                    required: [port, protocol, targetPort]
                    properties:
                      port: {type: integer}
                      protocol: {type: string}
                      targetPort: {type: string}
                      name: {type: string}
                      nodePort: {type: integer}
                endpointSlices:
                  type: array
                  items:
                    type: object
                    properties:
                      ports:
                        type: array
                        items:
                          type: object
                          properties:
                            name: {type: string}
                            port: {type: integer}
                            protocol: {type: string}
                      endpoints:
                        type: array
                        items:
                          type: object
                          properties:
                            addresses: {type: array, items: {type: string}}
                            conditions: {type: object, x-kubernetes-preserve-unknown-fields: true}
                            hostname: {type: string}
                            topology: {type: object, x-kubernetes-preserve-unknown-fields: true}
                            targetRef: {type: object, x-kubernetes-preserve-unknown-fields: true}
                serviceUid: {type: string}
                clusterIPs: {type: array, items: {type: string}}
                externalIPs: {type: array, items: {type: string}}
                keepsClients:
                  description: A node that is a member passes calls only to its own pods, with the client's address.
                  type: boolean
                changesTraffic:
                  description: The load balancer changes what clients send, so the nodes do not bypass it.
                  type: boolean
                nodeAddresses:
                  description: >-
                    The external IPs that a node forwards to the Service even if the address is the node's own.
                  type: array
                  items: {type: string}
                relays:
                  description: The members that are a node's own port. The node forwards their connections.
                  type: array
                  items:
                    type: object
                    properties:
                      node: {type: string}
                      protocol: {type: string}
                      port: {type: integer}
                      member: {type: string}
                      to: {type: string}
            status:
              type: object
              properties:
                loadbalancer:
                  type: object
                  required: [id, ip, name, port_id, project_id, provider, security_groups, subnet_id]
                  properties:
                    id: {type: string}
                    ip: {type: string}
                    name: {type: string}
                    port_id: {type: string}
                    project_id: {type: string}
                    provider: {type: string}
                    security_groups: {type: array, items: {type: string}}
                    subnet_id: {type: string}
                listeners:
                  type: array
                  items:
                    type: object
                    required: [id, loadbalancer_id, name, port, project_id, protocol]
                    properties:
                      id: {type: string}
                      loadbalancer_id: {type: string}
                      name: {type: string}
                      port: {type: integer}
                      project_id: {type: string}
                      protocol: {type: string}
                      timeout_client_data: {type: integer}
                      timeout_member_data: {type: integer}
                pools:
                  type: array
                  items:
                    type: object
                    required: [id, listener_id, loadbalancer_id, name, project_id, protocol]
                    properties:
                      id: {type: string}
                      listener_id: {type: string}
                      loadbalancer_id: {type: string}
                      name: {type: string}
                      project_id: {type: string}
                      protocol: {type: string}
                members:
                  type: array
                  items:
                    type: object
                    required: [id, ip, name, pool_id, port, project_id, subnet_id]
                    properties:
                      id: {type: string}
                      ip: {type: string}
                      name: {type: string}
                      pool_id: {type: string}
                      port: {type: integer}
                      project_id: {type: string}
                      subnet_id: {type: string}
                moreMembers:
                  description: The addresses of the members that do not fit into the members list.
                  type: array
                  items: {type: string}
                floatingIpDetached:
                  description: >-
                    The floating IP is still reserved for the Service, but is not attached to its load balancer.
                  type: boolean
                floatingIpShared:
                  description: The floating IP is attached to the load balancer of another Service, which serves both.
                  type: boolean
                hostname:
                  description: The host name that Kuryr has put into the Service's status.
                  type: string
                service_pub_ip_info:
                  type: object
                  required: [ip_id, ip_addr, alloc_method]
                  properties:
                    ip_id: {type: string}
                    ip_addr: {type: string}
                    alloc_method: {type: string}
                adoptedFor:
                  description: >-
                    A digest of what the Service asked for when its floating IP was taken over from the Python Kuryr.
                  type: string
                settled:
                  description: This is present while the load balancer matches the Service.
                  type: object
                  properties:
                    plan: {type: string}
                    octavia: {type: string}
                notices: {type: array, items: {type: string}}
