apiVersion: v2
name: coldrow
description: An inference server for recommendation models whose embedding tables do not fit in memory
type: application
version: 0.1.0
appVersion: 0.1.0
# For the label apps.kubernetes.io/pod-index.
kubeVersion: ">=1.28.0-0"
