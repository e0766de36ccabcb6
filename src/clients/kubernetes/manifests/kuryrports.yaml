apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: kuryrports.openstack.org
  annotations:
    kuryr.openstack.org/revision: "6"
spec:
  group: openstack.org
  scope: Namespaced
  names: {kind: KuryrPort, plural: kuryrports, singular: kuryrport, shortNames: [kp]}
  versions:
    - name: v1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: PodUID, type: string, jsonPath: .spec.podUid}
        - {name: Nodename, type: string, jsonPath: .spec.podNodeName}
        - {name: labels, type: string, jsonPath: .metadata.labels}
        - {name: Port, type: string, priority: 1, jsonPath: '.status.vifs.eth0.vif.versioned_object\.data.id'}
        - {name: Active, type: boolean, priority: 1, jsonPath: '.status.vifs.eth0.vif.versioned_object\.data.active'}
      schema:
        openAPIV3Schema:
          description: The Neutron ports of the pod with the same name. Written by kuryr-controller.
          type: object
          properties:
            spec:
              type: object
              required: [podUid, podNodeName]
              properties:
                podUid: {type: string}
                podNodeName: {type: string}
                hookBypass:
                  description: This is present if the node must not translate the pod's TCP calls to cluster IPs.
                  type: object
                  properties:
                    udp:
                      description: The node must not translate UDP either.
                      type: boolean
                    sidecarUser:
                      description: The user id of the pod's sidecar, whose own calls are translated.
                      type: integer
                podStatic: {type: boolean}
                podStaticUid:
                  description: >-
                    The UID that a static pod has on its node. It stays the same when the mirror pod is recreated.
                  type: string
                temporaryFilter:
                  description: >-
                    The new connections that the node lets pass in `ingress` and `egress`, until the port's security
                    groups have caught up with the NetworkPolicies. A direction that is absent is not filtered.
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                  x-kubernetes-map-type: atomic
            status:
              type: object
              required: [vifs]
              properties:
                vifs:
                  description: An os-vif object for each interface name.
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                  x-kubernetes-map-type: atomic
                pool:
                  description: The KuryrPortPool that the port of the first interface came from.
                  type: object
                  required: [name, generation]
                  properties:
                    name: {type: string}
                    generation: {type: integer, minimum: 1}
                    named:
                      description: The port has been given the pod's name.
                      type: boolean
                securityGroups:
                  description: >-
                    The security groups of the first interface's port. They are absent while they are being changed.
                  type: array
                  items: {type: string}
                choices:
                  description: >-
                    What the pod has been given because of its annotations, and the original state of a borrowed port.
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                  x-kubernetes-map-type: atomic
