apiVersion: v1
kind: ServiceAccount
metadata: {name: kuryr-controller, namespace: kube-system}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: kuryr-cni, namespace: kube-system}
---
# A ServiceAccount in it stands for the node of the same name.
apiVersion: v1
kind: Namespace
metadata: {name: kuryr-nodes}
---
# The roles are not named as the Python Kuryr's are, so applying them takes nothing from one that still runs.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: "kuryr:controller"}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, patch]
  # `kuryrctl status` and `explain` list them.
  - apiGroups: [""]
    resources: [events]
    verbs: [create, list]
  # Patching a Service takes the Python Kuryr's finalizer off it.
  - apiGroups: [""]
    resources: [services]
    verbs: [get, list, watch, patch]
  - apiGroups: [""]
    resources: [services/status]
    verbs: [patch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [openstack.org]
    resources: [kuryrloadbalancers]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get, list, watch]
  # Patching a NetworkPolicy takes the Python Kuryr's finalizer off it.
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list, watch, patch]
  - apiGroups: [openstack.org]
    resources: [kuryrnetworks, kuryrnetworkpolicies, kuryrsecuritygroups, kuryringresses]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [networking.k8s.io]
    resources: [ingresses, ingressclasses]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [ingresses/status]
    verbs: [patch]
  - apiGroups: [route.openshift.io]
    resources: [routes]
    verbs: [list, watch]
  - apiGroups: [route.openshift.io]
    resources: [routes/status]
    verbs: [patch]
  - apiGroups: [networking.k8s.io]
    resources: [servicecidrs]
    verbs: [list]
  - apiGroups: [openstack.org]
    resources: [kuryrports]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [openstack.org]
    resources: [kuryrnodes]
    verbs: [list, watch, patch]
  - apiGroups: [openstack.org]
    resources: [kuryrclusters]
    verbs: [list, watch, create, patch]
  - apiGroups: [openstack.org]
    resources: [kuryrportpools]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [openstack.org]
    resources: [kuryrportpools/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch]
  # A lasting address is kept for as long as its StatefulSet has that ordinal.
  - apiGroups: [apps]
    resources: [statefulsets]
    verbs: [get, list]
  # The pools get ports ready for the pods that a Deployment is about to create.
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [list, watch]
  - apiGroups: [k8s.cni.cncf.io]
    resources: [network-attachment-definitions]
    verbs: [get]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [kuryr-controller]
    verbs: [list, watch]
  # `kuryrctl migrate check` looks for what releases before Victoria stored.
  - apiGroups: [openstack.org]
    resources: [kuryrnets, kuryrnetpolicies]
    verbs: [list]
  # Without this rule, apply the definitions yourself after each upgrade.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames:
      - kuryrports.openstack.org
      - kuryrnodes.openstack.org
      - kuryrportpools.openstack.org
      - kuryrloadbalancers.openstack.org
      - kuryrnetworks.openstack.org
      - kuryrnetworkpolicies.openstack.org
      - kuryrsecuritygroups.openstack.org
      - kuryringresses.openstack.org
      - kuryrclusters.openstack.org
      - network-attachment-definitions.k8s.cni.cncf.io
    verbs: [get, create, patch]
---
# Nothing binds this. Bind it to the controller in each namespace whose Ingresses have TLS.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: "kuryr:ingress-secrets"}
rules:
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: "kuryr:daemon"}
rules:
  - apiGroups: [""]
    resources: [pods, nodes, namespaces]
    verbs: [get]
  # A daemon works out a pod's security groups in order to choose its port.
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  - apiGroups: [openstack.org]
    resources: [kuryrports]
    verbs: [get, list, watch]
  - apiGroups: [openstack.org]
    resources: [kuryrnodes]
    verbs: [list, watch, create]
  - apiGroups: [openstack.org]
    resources: [kuryrportpools, kuryrloadbalancers, kuryrclusters]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [services]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [openstack.org]
    resources: [kuryrnodes/status, kuryrportpools/status]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: "kuryr:controller"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "kuryr:controller"}
subjects:
  - {kind: ServiceAccount, name: kuryr-controller, namespace: kube-system}
  - {kind: Group, apiGroup: rbac.authorization.k8s.io, name: "kuryr:controllers"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: "kuryr:daemon"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "kuryr:daemon"}
subjects:
  - {kind: ServiceAccount, name: kuryr-cni, namespace: kube-system}
  - {kind: Group, apiGroup: rbac.authorization.k8s.io, name: "kuryr:nodes"}
  - {kind: Group, apiGroup: rbac.authorization.k8s.io, name: "system:serviceaccounts:kuryr-nodes"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: "kuryr:controller", namespace: kube-system}
rules:
  # RBAC cannot limit a create to one name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [kuryr-controller]
    verbs: [get, patch, delete]
  # The counter that tells a restored cluster from a current one.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [kuryr-counter]
    verbs: [get, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: "kuryr:controller", namespace: kube-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "kuryr:controller"}
subjects:
  - {kind: ServiceAccount, name: kuryr-controller, namespace: kube-system}
  - {kind: Group, apiGroup: rbac.authorization.k8s.io, name: "kuryr:controllers"}
---
# The controller renews its own token.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: "kuryr:controller-token", namespace: kube-system}
rules:
  - apiGroups: [""]
    resources: [serviceaccounts/token]
    resourceNames: [kuryr-controller]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: "kuryr:controller-token", namespace: kube-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "kuryr:controller-token"}
subjects:
  - {kind: ServiceAccount, name: kuryr-controller, namespace: kube-system}
---
# The controller gives each Node a ServiceAccount, and a Role with which its kubelet gets tokens of that account alone.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: "kuryr:controller", namespace: kuryr-nodes}
rules:
  # Some clusters let only those set an object's owner who may delete it.
  - apiGroups: [""]
    resources: [serviceaccounts]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [roles, rolebindings]
    verbs: [list, watch, create]
  # Kubernetes lets nobody grant a right that they lack.
  - apiGroups: [""]
    resources: [serviceaccounts/token]
    verbs: [create]
  - apiGroups: [""]
    resources: [serviceaccounts]
    verbs: [impersonate]
  # The admission policy kuryr-external-ips reads it.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [reserved-addresses]
    verbs: [get, create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: "kuryr:controller", namespace: kuryr-nodes}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "kuryr:controller"}
subjects:
  - {kind: ServiceAccount, name: kuryr-controller, namespace: kube-system}
  - {kind: Group, apiGroup: rbac.authorization.k8s.io, name: "kuryr:controllers"}
