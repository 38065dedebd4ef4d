# serve run deploy/ray_serve.yaml
applications:
  - name: torchless
    import_path: deploy.ray_serve:build
    args:
      arguments: [--demo]  # those of `torchless serve`; add a --state-dir that every node shares
    deployments:
      - name: torchless
        num_replicas: 2
        ray_actor_options: {num_cpus: 1}  # also the number of threads for one call
        request_router_config:  # requests with the same X-Session-Id header go to the same replica
          request_router_class: ray.serve.experimental.consistent_hash_router.ConsistentHashRouter
          request_router_kwargs: {num_fallback_replicas: 0}

http_options:
  host: 127.0.0.1
  port: 8000
