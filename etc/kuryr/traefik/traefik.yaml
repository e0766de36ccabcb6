# Traefik behind a Service of type LoadBalancer, for Ingresses and Gateway API; see docs/traefik.md.
apiVersion: v1
kind: Namespace
metadata:
  name: traefik
  labels: {pod-security.kubernetes.io/enforce: restricted}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: traefik, namespace: traefik}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: traefik}
rules:
  # Traefik serves nothing until it has listed each of these kinds, even those that no route uses.
  - apiGroups: [""]
    resources: [configmaps, namespaces, nodes, secrets, services]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [ingressclasses, ingresses]
    verbs: [list, watch]
  - apiGroups: [gateway.networking.k8s.io]
    resources: [backendtlspolicies, gatewayclasses, gateways, grpcroutes, httproutes, referencegrants, tlsroutes]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [ingresses/status]
    verbs: [update]
  - apiGroups: [gateway.networking.k8s.io]
    resources:
      - backendtlspolicies/status
      - gatewayclasses/status
      - gateways/status
      - grpcroutes/status
      - httproutes/status
      - tlsroutes/status
    verbs: [update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: traefik}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: traefik}
subjects: [{kind: ServiceAccount, name: traefik, namespace: traefik}]
---
apiVersion: networking.k8s.io/v1
kind: IngressClass
metadata: {name: traefik}
spec: {controller: traefik.io/ingress-controller}
---
apiVersion: gateway.networking.k8s.io/v1
kind: GatewayClass
metadata: {name: traefik}
spec: {controllerName: traefik.io/gateway-controller}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: traefik, namespace: traefik}
spec:
  replicas: 2
  # The load balancer needs time to start using a new pod before an old one goes.
  minReadySeconds: 10
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: traefik}
  template:
    metadata:
      labels: {app.kubernetes.io/name: traefik}
    spec:
      serviceAccountName: traefik
      # This covers the preStop sleep, and the 10 seconds that Traefik then gives to open requests.
      terminationGracePeriodSeconds: 45
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: DoNotSchedule
          nodeTaintsPolicy: Honor
          labelSelector:
            matchLabels: {app.kubernetes.io/name: traefik}
          # If the old pods counted too, a rollout could leave both new ones on one node.
          matchLabelKeys: [pod-template-hash]
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
        # A Gateway's listener must name a port that Traefik itself listens on, so those are 80 and 443.
        sysctls: [{name: net.ipv4.ip_unprivileged_port_start, value: "80"}]
      containers:
        - name: traefik
          image: docker.io/library/traefik:v3.7.1
          command: [traefik]
          args:
            - --entrypoints.web.address=:80
            - --entrypoints.web.asdefault=true
            - --entrypoints.websecure.address=:443
            - --entrypoints.websecure.asdefault=true
            - --entrypoints.websecure.http.tls=true
            - --entrypoints.health.address=:8080
            - --ping.entrypoint=health
            # Without a class, Traefik would also take the Ingresses that name none.
            - --providers.kubernetesingress.ingressclass=traefik
            - --providers.kubernetesingress.ingressendpoint.publishedservice=traefik/traefik
            # Without this, the prefix /aaa would match /aaab.
            - --providers.kubernetesingress.strictprefixmatching=true
            - --providers.kubernetesgateway.statusaddress.service.namespace=traefik
            - --providers.kubernetesgateway.statusaddress.service.name=traefik
            - --global.checknewversion=false
            - --log.level=INFO
            - --log.nocolor=true
          ports:
            - {name: web, containerPort: 80}
            - {name: websecure, containerPort: 443}
            - {name: health, containerPort: 8080}
          readinessProbe:
            httpGet: {path: /ping, port: health}
            # Traefik answers /ping before it has read the routes.
            initialDelaySeconds: 5
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /ping, port: health}
            initialDelaySeconds: 10
            timeoutSeconds: 5
          lifecycle:
            # The pod must keep answering until the load balancer has stopped using it.
            preStop:
              sleep: {seconds: 30}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: traefik, namespace: traefik}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: traefik}
---
apiVersion: v1
kind: Service
metadata: {name: traefik, namespace: traefik}
spec:
  type: LoadBalancer
  # With Cluster, a node that forwards a call would hide the client's address.
  externalTrafficPolicy: Local
  selector: {app.kubernetes.io/name: traefik}
  ports:
    - {name: web, port: 80, targetPort: web}
    - {name: websecure, port: 443, targetPort: websecure}
