apiVersion: v2
name: wardround-coordinator
description: A wardround coordinator. This chart has not been run on a cluster.
type: application
version: 0.1.0
kubeVersion: ">=1.25.0-0"
