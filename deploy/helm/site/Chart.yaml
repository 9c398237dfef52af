apiVersion: v2
name: wardround-site
description: One hospital's wardround site. This chart has not been run on a cluster.
type: application
version: 0.1.0
kubeVersion: ">=1.25.0-0"
