# The Network Plumbing Working Group's kind. It has no revision of ours, so one that is there already stays.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: network-attachment-definitions.k8s.cni.cncf.io
spec:
  group: k8s.cni.cncf.io
  scope: Namespaced
  names:
    kind: NetworkAttachmentDefinition
    plural: network-attachment-definitions
    singular: network-attachment-definition
    shortNames: [net-attach-def]
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          description: >-
            A further network that pods can join. Kuryr reads only the annotation openstack.org/kuryr-config on it.
          type: object
          properties:
            spec:
              type: object
              properties:
                config: {type: string}
