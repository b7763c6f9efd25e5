# It needs a Secret named normd, with tls.crt, tls.key and tokens.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [deployment.yaml, service.yaml, scaling.yaml]
labels:
  - pairs: { app.kubernetes.io/name: normd }
    includeSelectors: true
images:
  - { name: normd, newName: normd, newTag: cuda13 } # where you pushed it
