apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: kuryrnetworkpolicies.openstack.org
  annotations:
    kuryr.openstack.org/revision: "2"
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
                  description: The id of the policy's security group. It is absent if the policy allows nothing.
                  type: string
                securityGroupRules:
                  description: The first 1000 rules of the security group in securityGroupId.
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
                  description: Every security group that the policy needs and that exists.
                  type: array
                  items:
                    type: object
                    properties:
                      purpose: {type: string}
                      id: {type: string}
                applied:
                  description: >-
                    Neutron has every security group and rule that this generation of the policy needs, and the policy's
                    pods are in those groups.
                  type: boolean
                rulesMade:
                  description: >-
                    How many of the planned rules exist in the policy's own security groups. It is present only until
                    the policy is applied.
                  type: integer
                rulesPlanned: {type: integer}
                notices:
                  description: Each notice describes a way in which the security groups allow less than the policy does.
                  type: array
                  items: {type: string}
                digest: {type: string}
