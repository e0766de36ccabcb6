# Kuryr in pods; see docs/in-pods.md. The objects have the Python Kuryr's names.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - rbac.yaml
  # Needs Kubernetes 1.30.
  - admission.yaml
  - controller.yaml
  - daemon.yaml

images:
  # Set newName to where you have pushed the image.
  - name: kuryr
    newName: localhost/kuryr
    newTag: 12.0.0

configMapGenerator:
  - name: kuryr-config
    namespace: kube-system
    files: [kuryr.conf]

secretGenerator:
  - name: kuryr-login
    namespace: kube-system
    files: [login.conf]

generatorOptions:
  disableNameSuffixHash: true
