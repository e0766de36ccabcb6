apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: kuryrnetworkpolicies.openstack.org
  annotations:
    kuryr.openstack.org/revision: "1"
spec:
  group: openstack.org
  scope: Namespaced
  names: {kind: KuryrNetworkPolicy, plural: kuryrnetworkpolicies, singular: kuryrnetworkpolicy, shortNames: [knp]}
  versions:
    - name: v1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: SG-ID, type: string, jsonPath: .status.securityGroupId}
        - {name: Applied, type: boolean, jsonPath: .status.applied}
        - {name: Notices, type: string, priority: 1, jsonPath: .status.notices}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: The security groups of the NetworkPolicy with the same name. Written by kuryr-controller.
          type: object
          required: [spec, status]
          properties:
            spec:
              type: object
              required: [ingressSgRules, egressSgRules, podSelector, policyTypes]
              properties:
                podSelector: &selector
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                  x-kubernetes-map-type: atomic
                policyTypes: {type: array, items: {type: string}}
                ingressSgRules: &rules
                  type: array
                  items:
                    type: object
                    required: [sgRule]
                    properties:
                      sgRule:
                        type: object
                        properties:
                          description: {type: string}
                          direction: {type: string}
                          ethertype: {type: string}
                          protocol: {type: string}
                          port_range_min: {type: integer}
                          port_range_max: {type: integer}
                          remote_ip_prefix: {type: string}
                          remote_group_id: {type: string}
                          remote_address_group_id: {type: string}
                      namespace: {type: string}
                      affectedPods:
                        type: array
                        items:
                          type: object
                          required: [podIP, podNamespace]
                          properties:
                            podIP: {type: string}
                            podNamespace: {type: string}
                egressSgRules: *rules
            status:
              type: object
              required: [securityGroupRules]
              properties:
                podSelector: *selector
                securityGroupId:
                  description: Absent if the policy allows nothing.
                  type: string
                securityGroupRules:
                  description: The first 1000 of that group.
                  type: array
                  items:
                    type: object
                    required: [id]
                    properties:
                      id: {type: string}
                      security_group_id: {type: string}
                      description: {type: string}
                      direction: {type: string}
                      ethertype: {type: string}
                      protocol: {type: string}
                      port_range_min: {type: integer}
                      port_range_max: {type: integer}
                      remote_ip_prefix: {type: string}
                      remote_group_id: {type: string}
                      remote_address_group_id: {type: string}
                policyUid: {type: string}
                policyGeneration: {type: integer}
                groups:
                  description: Every group that the policy needs and has.
                  type: array
                  items:
                    type: object
                    properties:
                      purpose: {type: string}
                      id: {type: string}
                applied:
                  description: Neutron has every group and rule that is planned for this generation, and its pods are in them.
                  type: boolean
                rulesMade:
                  description: Until it is applied, how many of the planned rules its own groups have.
                  type: integer
                rulesPlanned: {type: integer}
                notices:
                  description: Where the result is tighter than the policy asks.
                  type: array
                  items: {type: string}
                digest: {type: string}
