# The public surface of release 0.1.0 (commit bf170fc), written by support/public_surface.py.
# Never edit this file: a difference from it breaks a user.
names:
  hetccl.__version__: {}
  hetccl.dump:
    arguments:
      folder: {kind: positional_or_keyword, position: 0, default: None}
  hetccl.stats:
    arguments:
      group: {kind: positional_or_keyword, position: 0, default: None}
  hetccl.backend.Joining:
    arguments:
      store: {kind: positional_or_keyword, position: 0}
      rank: {kind: positional_or_keyword, position: 1}
      size: {kind: positional_or_keyword, position: 2}
      world_ranks: {kind: positional_or_keyword, position: 3}
      name: {kind: positional_or_keyword, position: 4}
      address: {kind: positional_or_keyword, position: 5}
      options: {kind: positional_or_keyword, position: 6, default: None}
  hetccl.backend.Joining.address: {}
  hetccl.backend.Joining.name: {}
  hetccl.backend.Joining.options: {}
  hetccl.backend.Joining.rank: {}
  hetccl.backend.Joining.size: {}
  hetccl.backend.Joining.store: {}
  hetccl.backend.Joining.world_ranks: {}
  hetccl.backend.Library:
    arguments:
      name: {kind: positional_or_keyword, position: 0}
      lacks: {kind: positional_or_keyword, position: 1, default: frozenset()}
  hetccl.backend.Library.lacks: {}
  hetccl.backend.Library.name: {}
  hetccl.backend.TorchBackend: {}
  hetccl.backend.TorchBackend.can_abort: {}
  hetccl.backend.TorchBackend.device_type: {}
  hetccl.backend.TorchBackend.join:
    arguments:
      self: {kind: positional_or_keyword, position: 0}
      joining: {kind: positional_or_keyword, position: 1}
  hetccl.backend.TorchBackend.library: {}
  hetccl.backend.TorchBackend.library_version:
    arguments:
      self: {kind: positional_or_keyword, position: 0}
  hetccl.backend.TorchBackend.options_type:
    arguments:
      self: {kind: positional_or_keyword, position: 0}
  hetccl.balance.BalancedBatchSampler:
    arguments:
      dataset: {kind: positional_or_keyword, position: 0}
      global_batch_size: {kind: positional_or_keyword, position: 1}
      speed: {kind: positional_or_keyword, position: 2}
      max_batch_size: {kind: keyword_only, default: None}
      accumulation: {kind: keyword_only, default: '1'}
      shuffle: {kind: keyword_only, default: 'True'}
      seed: {kind: keyword_only, default: '0'}
      drop_last: {kind: keyword_only, default: 'False'}
      replica: {kind: keyword_only, default: None}
      group: {kind: keyword_only, default: None}
  hetccl.balance.BalancedBatchSampler.__iter__: {}
  hetccl.balance.BalancedBatchSampler.__len__: {}
  hetccl.balance.BalancedBatchSampler.set_epoch:
    arguments:
      self: {kind: positional_or_keyword, position: 0}
      epoch: {kind: positional_or_keyword, position: 1}
  hetccl.balance.BalancedBatchSampler.shares: {}
  hetccl.balance.BalancedBatchSampler.steps:
    arguments:
      self: {kind: positional_or_keyword, position: 0}
      loader: {kind: positional_or_keyword, position: 1}
      model: {kind: positional_or_keyword, position: 2, default: None}
      count: {kind: keyword_only, default: None}
  hetccl.balance.Speed:
    arguments:
      samples_per_second: {kind: positional_or_keyword, position: 0}
      fixed_seconds: {kind: positional_or_keyword, position: 1, default: '0.0'}
  hetccl.balance.Speed.fixed_seconds: {}
  hetccl.balance.Speed.samples_per_second: {}
  hetccl.balance.domain_mesh:
    arguments:
      inside: {kind: positional_or_keyword, position: 0}
      across: {kind: positional_or_keyword, position: 1, default: '''replicate'''}
  hetccl.balance.find_drift:
    arguments:
      model: {kind: positional_or_keyword, position: 0}
      '*': {kind: var_positional}
      ignore: {kind: keyword_only, default: ()}
      running_stats: {kind: keyword_only, default: 'False'}
      group: {kind: keyword_only, default: None}
  hetccl.balance.measure:
    arguments:
      model: {kind: positional_or_keyword, position: 0}
      run_pass: {kind: positional_or_keyword, position: 1}
      batch_sizes: {kind: positional_or_keyword, position: 2}
      repeats: {kind: keyword_only, default: '9'}
      group: {kind: keyword_only, default: None}
  hetccl.balance.resync:
    arguments:
      model: {kind: positional_or_keyword, position: 0}
      '*': {kind: var_positional}
      ignore: {kind: keyword_only, default: ()}
      running_stats: {kind: keyword_only, default: 'False'}
      group: {kind: keyword_only, default: None}
  hetccl.errors.CallTimeoutError:
    bases: [HetcclError, DistBackendError, DistError, RuntimeError, Exception, BaseException]
  hetccl.errors.CallTimeoutError.ranks: {}
  hetccl.errors.HetcclError:
    bases: [DistBackendError, DistError, RuntimeError, Exception, BaseException]
  hetccl.errors.HetcclError.ranks: {}
  hetccl.errors.MismatchError:
    bases: [HetcclError, DistBackendError, DistError, RuntimeError, Exception, BaseException]
  hetccl.errors.MismatchError.ranks: {}
  hetccl.errors.PeerError:
    bases: [HetcclError, DistBackendError, DistError, RuntimeError, Exception, BaseException]
  hetccl.errors.PeerError.ranks: {}
  hetccl.kv.CacheMiss:
    bases: [HetcclError, DistBackendError, DistError, RuntimeError, Exception, BaseException]
  hetccl.kv.CacheMiss.after:
    arguments:
      tokens: {kind: positional_or_keyword, position: 0}
      cause: {kind: positional_or_keyword, position: 1}
  hetccl.kv.CacheMiss.ranks: {}
  hetccl.kv.CacheMiss.tokens: {}
  hetccl.kv.Connector:
    arguments:
      store: {kind: positional_or_keyword, position: 0}
      prefill: {kind: keyword_only}
      decode: {kind: keyword_only, default: ()}
      group: {kind: keyword_only, default: None}
      memory: {kind: keyword_only, default: '''2G'''}
      timeout: {kind: keyword_only, default: None}
  hetccl.kv.Connector.__enter__: {}
  hetccl.kv.Connector.__exit__: {}
  hetccl.kv.Connector.accept:
    arguments:
      self: {kind: positional_or_keyword, position: 0}
      timeout: {kind: positional_or_keyword, position: 1, default: None}
  hetccl.kv.Connector.close:
    arguments:
      self: {kind: positional_or_keyword, position: 0}
  hetccl.kv.Connector.device: {}
  hetccl.kv.Connector.lookup:
    arguments:
      self: {kind: positional_or_keyword, position: 0}
      tokens: {kind: positional_or_keyword, position: 1}
  hetccl.kv.Connector.start_load:
    arguments:
      self: {kind: positional_or_keyword, position: 0}
      tokens: {kind: positional_or_keyword, position: 1}
      decode: {kind: keyword_only, default: None}
      path: {kind: keyword_only, default: '''auto'''}
  hetccl.kv.Connector.stats:
    arguments:
      self: {kind: positional_or_keyword, position: 0}
  hetccl.kv.Connector.store: {}
  hetccl.kv.Handover:
    arguments:
      tokens: {kind: positional_or_keyword, position: 0}
      layers: {kind: positional_or_keyword, position: 1}
      note: {kind: positional_or_keyword, position: 2}
      source: {kind: positional_or_keyword, position: 3}
  hetccl.kv.Handover.layers: {}
  hetccl.kv.Handover.note: {}
  hetccl.kv.Handover.source: {}
  hetccl.kv.Handover.tokens: {}
  hetccl.kv.Layout:
    arguments:
      model: {kind: positional_or_keyword, position: 0}
      layers: {kind: positional_or_keyword, position: 1}
      shape: {kind: positional_or_keyword, position: 2}
      dtype: {kind: positional_or_keyword, position: 3}
      block_tokens: {kind: positional_or_keyword, position: 4, default: '64'}
  hetccl.kv.Layout.block_tokens: {}
  hetccl.kv.Layout.dtype: {}
  hetccl.kv.Layout.fingerprint: {}
  hetccl.kv.Layout.layers: {}
  hetccl.kv.Layout.model: {}
  hetccl.kv.Layout.shape: {}
  hetccl.kv.NoRoomError:
    bases: [HetcclError, DistBackendError, DistError, RuntimeError, Exception, BaseException]
  hetccl.kv.NoRoomError.ranks: {}
  hetccl.kv.Request: {}
  hetccl.kv.Request.__enter__: {}
  hetccl.kv.Request.__exit__: {}
  hetccl.kv.Request.cached: {}
  hetccl.kv.Request.cancel:
    arguments:
      self: {kind: positional_or_keyword, position: 0}
  hetccl.kv.Request.path: {}
  hetccl.kv.Request.save_layer:
    arguments:
      self: {kind: positional_or_keyword, position: 0}
      layer: {kind: positional_or_keyword, position: 1}
      kv: {kind: positional_or_keyword, position: 2}
  hetccl.kv.Request.tokens: {}
  hetccl.kv.Request.wait_for_layer:
    arguments:
      self: {kind: positional_or_keyword, position: 0}
      layer: {kind: positional_or_keyword, position: 1}
  hetccl.kv.Request.wait_for_saves:
    arguments:
      self: {kind: positional_or_keyword, position: 0}
      note: {kind: positional_or_keyword, position: 1, default: None}
  hetccl.kv.Store:
    arguments:
      folder: {kind: positional_or_keyword, position: 0}
      layout: {kind: positional_or_keyword, position: 1}
      limit: {kind: positional_or_keyword, position: 2, default: None}
  hetccl.kv.Store.folder: {}
  hetccl.kv.Store.layout: {}
  hetccl.kv.Store.load:
    arguments:
      self: {kind: positional_or_keyword, position: 0}
      tokens: {kind: positional_or_keyword, position: 1}
  hetccl.kv.Store.lookup:
    arguments:
      self: {kind: positional_or_keyword, position: 0}
      tokens: {kind: positional_or_keyword, position: 1}
  hetccl.kv.Store.save:
    arguments:
      self: {kind: positional_or_keyword, position: 0}
      tokens: {kind: positional_or_keyword, position: 1}
      layers: {kind: positional_or_keyword, position: 2}
  hetccl.kv.Store.stats:
    arguments:
      self: {kind: positional_or_keyword, position: 0}
  hetccl.kv.scheduler.Engine:
    arguments:
      tokens: {kind: positional_or_keyword, position: 0, default: '0'}
      requests: {kind: positional_or_keyword, position: 1, default: '0'}
      read_queue: {kind: positional_or_keyword, position: 2, default: '0'}
      room: {kind: positional_or_keyword, position: 3, default: inf}
  hetccl.kv.scheduler.Engine.read_queue: {}
  hetccl.kv.scheduler.Engine.requests: {}
  hetccl.kv.scheduler.Engine.room: {}
  hetccl.kv.scheduler.Engine.tokens: {}
  hetccl.kv.scheduler.balanced_ratios:
    arguments:
      gpus: {kind: positional_or_keyword, position: 0}
      nic: {kind: positional_or_keyword, position: 1}
      storage: {kind: positional_or_keyword, position: 2}
      memory: {kind: positional_or_keyword, position: 3}
  hetccl.kv.scheduler.choose_path:
    arguments:
      prefill_queue: {kind: positional_or_keyword, position: 0}
      decode_queue: {kind: positional_or_keyword, position: 1}
  hetccl.kv.scheduler.fill_batch:
    arguments:
      waiting: {kind: positional_or_keyword, position: 0}
      seconds: {kind: positional_or_keyword, position: 1}
      quota: {kind: positional_or_keyword, position: 2, default: '0.3'}
  hetccl.kv.scheduler.place_decode:
    arguments:
      lengths: {kind: positional_or_keyword, position: 0}
      engines: {kind: positional_or_keyword, position: 1}
  hetccl.kv.scheduler.place_in_groups:
    arguments:
      lengths: {kind: positional_or_keyword, position: 0}
      groups: {kind: positional_or_keyword, position: 1}
  hetccl.kv.scheduler.place_prefill:
    arguments:
      lengths: {kind: positional_or_keyword, position: 0}
      engines: {kind: positional_or_keyword, position: 1}
      short_queue: {kind: keyword_only}
      most_tokens: {kind: keyword_only}
  hetccl.kv.transformers.LoadingCache:
    arguments:
      request: {kind: positional_or_keyword, position: 0}
  hetccl.kv.transformers.as_argument:
    arguments:
      model: {kind: positional_or_keyword, position: 0}
      cache: {kind: positional_or_keyword, position: 1}
  hetccl.kv.transformers.cache_of:
    arguments:
      layers: {kind: positional_or_keyword, position: 0}
  hetccl.kv.transformers.layers_of:
    arguments:
      cache: {kind: positional_or_keyword, position: 0}
  hetccl.kv.transformers.layout_of:
    arguments:
      model: {kind: positional_or_keyword, position: 0}
      block_tokens: {kind: positional_or_keyword, position: 1, default: '64'}
      name: {kind: positional_or_keyword, position: 2, default: None}
  hetccl.kv.transformers.prefill:
    arguments:
      model: {kind: positional_or_keyword, position: 0}
      request: {kind: positional_or_keyword, position: 1}
      chunk: {kind: positional_or_keyword, position: 2, default: None}
  hetccl.moe.Dispatched:
    arguments:
      tokens: {kind: positional_or_keyword, position: 0}
      counts: {kind: positional_or_keyword, position: 1}
      handle: {kind: positional_or_keyword, position: 2}
  hetccl.moe.Dispatched.counts: {}
  hetccl.moe.Dispatched.handle: {}
  hetccl.moe.Dispatched.tokens: {}
  hetccl.moe.Fp8:
    arguments:
      values: {kind: positional_or_keyword, position: 0}
      scales: {kind: positional_or_keyword, position: 1}
  hetccl.moe.Fp8.scales: {}
  hetccl.moe.Fp8.values: {}
  hetccl.moe.Group:
    arguments:
      experts: {kind: positional_or_keyword, position: 0}
      hidden: {kind: keyword_only}
      topk: {kind: keyword_only}
      max_tokens: {kind: keyword_only}
      group: {kind: keyword_only, default: None}
      dtype: {kind: keyword_only, default: torch.bfloat16}
      mode: {kind: keyword_only, default: '''auto'''}
      layout: {kind: keyword_only, default: '''expert_major'''}
      alignment: {kind: keyword_only, default: '1'}
      fp8: {kind: keyword_only, default: 'False'}
      multiprocessors: {kind: keyword_only, default: None}
      timeout: {kind: keyword_only, default: None}
  hetccl.moe.Group.__enter__: {}
  hetccl.moe.Group.__exit__: {}
  hetccl.moe.Group.check:
    arguments:
      self: {kind: positional_or_keyword, position: 0}
  hetccl.moe.Group.close:
    arguments:
      self: {kind: positional_or_keyword, position: 0}
  hetccl.moe.Group.combine:
    arguments:
      self: {kind: positional_or_keyword, position: 0}
      expert_out: {kind: positional_or_keyword, position: 1}
      handle: {kind: positional_or_keyword, position: 2}
      send_only: {kind: keyword_only, default: 'False'}
  hetccl.moe.Group.device: {}
  hetccl.moe.Group.dispatch:
    arguments:
      self: {kind: positional_or_keyword, position: 0}
      tokens: {kind: positional_or_keyword, position: 1}
      topk_ids: {kind: positional_or_keyword, position: 2, default: None}
      topk_weights: {kind: positional_or_keyword, position: 3, default: None}
      handle: {kind: keyword_only, default: None}
      dequantise: {kind: keyword_only, default: 'True'}
      send_only: {kind: keyword_only, default: 'False'}
  hetccl.moe.Group.load:
    arguments:
      self: {kind: positional_or_keyword, position: 0}
      reset: {kind: positional_or_keyword, position: 1, default: 'False'}
  hetccl.moe.Group.local_experts: {}
  hetccl.moe.Group.mode: {}
  hetccl.moe.Group.stats:
    arguments:
      self: {kind: positional_or_keyword, position: 0}
  hetccl.moe.Handle: {}
  hetccl.moe.Handle.ids: {}
  hetccl.moe.Handle.offsets: {}
  hetccl.moe.Handle.weights: {}
  hetccl.moe.InFlight: {}
  hetccl.moe.InFlight.complete:
    arguments:
      self: {kind: positional_or_keyword, position: 0}
  hetccl.moe.deep_ep.Buffer:
    arguments:
      group: {kind: positional_or_keyword, position: 0}
      num_nvl_bytes: {kind: positional_or_keyword, position: 1, default: '0'}
      num_rdma_bytes: {kind: positional_or_keyword, position: 2, default: '0'}
      low_latency_mode: {kind: positional_or_keyword, position: 3, default: 'False'}
      '*': {kind: var_positional}
      '**': {kind: var_keyword}
  hetccl.moe.deep_ep.Buffer.capture:
    arguments: {}
  hetccl.moe.deep_ep.Buffer.clean_low_latency_buffer:
    arguments:
      self: {kind: positional_or_keyword, position: 0}
      '*': {kind: var_positional}
      '**': {kind: var_keyword}
  hetccl.moe.deep_ep.Buffer.combine:
    arguments:
      self: {kind: positional_or_keyword, position: 0}
      x: {kind: positional_or_keyword, position: 1}
      handle: {kind: positional_or_keyword, position: 2}
      topk_weights: {kind: positional_or_keyword, position: 3, default: None}
      bias: {kind: positional_or_keyword, position: 4, default: None}
      config: {kind: positional_or_keyword, position: 5, default: None}
      previous_event: {kind: positional_or_keyword, position: 6, default: None}
      async_finish: {kind: positional_or_keyword, position: 7, default: 'False'}
      allocate_on_comm_stream: {kind: positional_or_keyword, position: 8, default: 'False'}
  hetccl.moe.deep_ep.Buffer.destroy:
    arguments:
      self: {kind: positional_or_keyword, position: 0}
  hetccl.moe.deep_ep.Buffer.dispatch:
    arguments:
      self: {kind: positional_or_keyword, position: 0}
      x: {kind: positional_or_keyword, position: 1}
      handle: {kind: positional_or_keyword, position: 2, default: None}
      num_tokens_per_rank: {kind: positional_or_keyword, position: 3, default: None}
      num_tokens_per_rdma_rank: {kind: positional_or_keyword, position: 4, default: None}
      is_token_in_rank: {kind: positional_or_keyword, position: 5, default: None}
      num_tokens_per_expert: {kind: positional_or_keyword, position: 6, default: None}
      topk_idx: {kind: positional_or_keyword, position: 7, default: None}
      topk_weights: {kind: positional_or_keyword, position: 8, default: None}
      expert_alignment: {kind: positional_or_keyword, position: 9, default: '1'}
      num_worst_tokens: {kind: positional_or_keyword, position: 10, default: '0'}
      config: {kind: positional_or_keyword, position: 11, default: None}
      previous_event: {kind: positional_or_keyword, position: 12, default: None}
      async_finish: {kind: positional_or_keyword, position: 13, default: 'False'}
      allocate_on_comm_stream: {kind: positional_or_keyword, position: 14, default: 'False'}
  hetccl.moe.deep_ep.Buffer.get_combine_config:
    arguments:
      num_ranks: {kind: positional_or_keyword, position: 0}
  hetccl.moe.deep_ep.Buffer.get_dispatch_config:
    arguments:
      num_ranks: {kind: positional_or_keyword, position: 0}
  hetccl.moe.deep_ep.Buffer.get_dispatch_layout:
    arguments:
      self: {kind: positional_or_keyword, position: 0}
      topk_idx: {kind: positional_or_keyword, position: 1}
      num_experts: {kind: positional_or_keyword, position: 2}
      previous_event: {kind: positional_or_keyword, position: 3, default: None}
      async_finish: {kind: positional_or_keyword, position: 4, default: 'False'}
      allocate_on_comm_stream: {kind: positional_or_keyword, position: 5, default: 'False'}
  hetccl.moe.deep_ep.Buffer.get_low_latency_rdma_size_hint:
    arguments:
      num_max_dispatch_tokens_per_rank: {kind: positional_or_keyword, position: 0}
      hidden: {kind: positional_or_keyword, position: 1}
      num_ranks: {kind: positional_or_keyword, position: 2}
      num_experts: {kind: positional_or_keyword, position: 3}
  hetccl.moe.deep_ep.Buffer.group: {}
  hetccl.moe.deep_ep.Buffer.group_size: {}
  hetccl.moe.deep_ep.Buffer.low_latency_combine:
    arguments:
      self: {kind: positional_or_keyword, position: 0}
      x: {kind: positional_or_keyword, position: 1}
      topk_idx: {kind: positional_or_keyword, position: 2}
      topk_weights: {kind: positional_or_keyword, position: 3}
      handle: {kind: positional_or_keyword, position: 4}
      use_logfmt: {kind: positional_or_keyword, position: 5, default: 'False'}
      zero_copy: {kind: positional_or_keyword, position: 6, default: 'False'}
      async_finish: {kind: positional_or_keyword, position: 7, default: 'False'}
      return_recv_hook: {kind: positional_or_keyword, position: 8, default: 'False'}
      out: {kind: positional_or_keyword, position: 9, default: None}
      combine_wait_recv_cost_stats: {kind: positional_or_keyword, position: 10, default: None}
  hetccl.moe.deep_ep.Buffer.low_latency_dispatch:
    arguments:
      self: {kind: positional_or_keyword, position: 0}
      x: {kind: positional_or_keyword, position: 1}
      topk_idx: {kind: positional_or_keyword, position: 2}
      num_max_dispatch_tokens_per_rank: {kind: positional_or_keyword, position: 3}
      num_experts: {kind: positional_or_keyword, position: 4}
      cumulative_local_expert_recv_stats: {kind: positional_or_keyword, position: 5, default: None}
      dispatch_wait_recv_cost_stats: {kind: positional_or_keyword, position: 6, default: None}
      use_fp8: {kind: positional_or_keyword, position: 7, default: 'True'}
      round_scale: {kind: positional_or_keyword, position: 8, default: 'False'}
      use_ue8m0: {kind: positional_or_keyword, position: 9, default: 'False'}
      async_finish: {kind: positional_or_keyword, position: 10, default: 'False'}
      return_recv_hook: {kind: positional_or_keyword, position: 11, default: 'False'}
      '**': {kind: var_keyword}
  hetccl.moe.deep_ep.Buffer.low_latency_mode: {}
  hetccl.moe.deep_ep.Buffer.num_nvl_bytes: {}
  hetccl.moe.deep_ep.Buffer.num_rdma_bytes: {}
  hetccl.moe.deep_ep.Buffer.num_sms: {}
  hetccl.moe.deep_ep.Buffer.rank: {}
  hetccl.moe.deep_ep.Buffer.set_num_sms:
    arguments:
      new_num_sms: {kind: positional_or_keyword, position: 0}
  hetccl.moe.deep_ep.Config:
    arguments:
      num_sms: {kind: positional_or_keyword, position: 0, default: '0'}
      '*': {kind: var_positional}
      '**': {kind: var_keyword}
  hetccl.moe.deep_ep.Config.get_nvl_buffer_size_hint:
    arguments:
      self: {kind: positional_or_keyword, position: 0}
      hidden_bytes: {kind: positional_or_keyword, position: 1}
      num_ranks: {kind: positional_or_keyword, position: 2}
  hetccl.moe.deep_ep.Config.get_rdma_buffer_size_hint:
    arguments:
      self: {kind: positional_or_keyword, position: 0}
      hidden_bytes: {kind: positional_or_keyword, position: 1}
      num_ranks: {kind: positional_or_keyword, position: 2}
  hetccl.moe.deep_ep.Config.num_sms: {}
  hetccl.moe.deep_ep.EventHandle:
    arguments: {}
  hetccl.moe.deep_ep.EventHandle.current_stream_wait:
    arguments:
      self: {kind: positional_or_keyword, position: 0}
  hetccl.moe.deep_ep.EventOverlap:
    arguments:
      event: {kind: positional_or_keyword, position: 0, default: None}
      extra_tensors: {kind: positional_or_keyword, position: 1, default: None}
  hetccl.moe.deep_ep.EventOverlap.__enter__: {}
  hetccl.moe.deep_ep.EventOverlap.__exit__: {}
  hetccl.moe.deep_ep.EventOverlap.current_stream_wait:
    arguments:
      self: {kind: positional_or_keyword, position: 0}
  hetccl.moe.deep_ep.EventOverlap.event: {}
  hetccl.moe.deep_ep.EventOverlap.extra_tensors: {}
  hetccl.moe.deep_ep.install:
    arguments:
      replace: {kind: positional_or_keyword, position: 0, default: 'False'}
commands:
  hetccl:
    -h:
      values: 0
      required: false
      default: '''==SUPPRESS=='''
      choices: []
    --help:
      values: 0
      required: false
      default: '''==SUPPRESS=='''
      choices: []
    --version:
      values: 0
      required: false
      default: '''==SUPPRESS=='''
      choices: []
    argument 1:
      values: A...
      required: true
      default: None
      choices: [bench, doctor, plan, run, simulate]
  hetccl run:
    -h:
      values: 0
      required: false
      default: '''==SUPPRESS=='''
      choices: []
    --help:
      values: 0
      required: false
      default: '''==SUPPRESS=='''
      choices: []
    -m:
      values: 0
      required: false
      default: 'False'
      choices: []
    argument 1:
      values: null
      required: true
      default: None
      choices: []
  hetccl bench:
    -h:
      values: 0
      required: false
      default: '''==SUPPRESS=='''
      choices: []
    --help:
      values: 0
      required: false
      default: '''==SUPPRESS=='''
      choices: []
    argument 1:
      values: null
      required: true
      default: None
      choices: [all_gather, all_reduce, all_to_all, broadcast, gather, reduce, reduce_scatter, scatter, sendrecv]
    -b:
      values: null
      required: false
      default: '''32M'''
      choices: []
    --minbytes:
      values: null
      required: false
      default: '''32M'''
      choices: []
    -e:
      values: null
      required: false
      default: None
      choices: []
    --maxbytes:
      values: null
      required: false
      default: None
      choices: []
    -i:
      values: null
      required: false
      default: '''1M'''
      choices: []
    --stepbytes:
      values: null
      required: false
      default: '''1M'''
      choices: []
    -f:
      values: null
      required: false
      default: '1'
      choices: []
    --stepfactor:
      values: null
      required: false
      default: '1'
      choices: []
    -n:
      values: null
      required: false
      default: None
      choices: []
    --iters:
      values: null
      required: false
      default: None
      choices: []
    -w:
      values: null
      required: false
      default: '1'
      choices: []
    --warmup_iters:
      values: null
      required: false
      default: '1'
      choices: []
    -m:
      values: null
      required: false
      default: '1'
      choices: []
    --agg_iters:
      values: null
      required: false
      default: '1'
      choices: []
    -o:
      values: null
      required: false
      default: '''sum'''
      choices: [all, avg, max, min, prod, sum]
    --op:
      values: null
      required: false
      default: '''sum'''
      choices: [all, avg, max, min, prod, sum]
    -d:
      values: null
      required: false
      default: '''float'''
      choices: [all, bfloat16, double, float, half, int32, int64, int8, uint8]
    --datatype:
      values: null
      required: false
      default: '''float'''
      choices: [all, bfloat16, double, float, half, int32, int64, int8, uint8]
    -r:
      values: null
      required: false
      default: '0'
      choices: []
    --root:
      values: null
      required: false
      default: '0'
      choices: []
    -c:
      values: null
      required: false
      default: '1'
      choices: []
    --check:
      values: null
      required: false
      default: '1'
      choices: []
    -a:
      values: null
      required: false
      default: '1'
      choices: ['0', '1', '2', '3']
    --average:
      values: null
      required: false
      default: '1'
      choices: ['0', '1', '2', '3']
    -z:
      values: null
      required: false
      default: '0'
      choices: ['0', '1']
    --blocking:
      values: null
      required: false
      default: '0'
      choices: ['0', '1']
    -g:
      values: null
      required: false
      default: '1'
      choices: ['1']
    --ngpus:
      values: null
      required: false
      default: '1'
      choices: ['1']
    -t:
      values: null
      required: false
      default: '1'
      choices: ['1']
    --nthreads:
      values: null
      required: false
      default: '1'
      choices: ['1']
    --against:
      values: null
      required: false
      default: '[]'
      choices: []
    --json:
      values: null
      required: false
      default: None
      choices: []
    --plot:
      values: null
      required: false
      default: None
      choices: []
    --layout:
      values: null
      required: false
      default: None
      choices: []
    --devices:
      values: null
      required: false
      default: None
      choices: []
  hetccl bench kv:
    -h:
      values: 0
      required: false
      default: '''==SUPPRESS=='''
      choices: []
    --help:
      values: 0
      required: false
      default: '''==SUPPRESS=='''
      choices: []
    --trace:
      values: null
      required: false
      default: '''64K'''
      choices: [32K, 48K, 64K]
    --agents:
      values: null
      required: false
      default: '24'
      choices: []
    --turns:
      values: null
      required: false
      default: '4'
      choices: []
    --storage:
      values: null
      required: false
      default: '''32M'''
      choices: []
    --compute:
      values: null
      required: false
      default: '40'
      choices: []
    --deadline:
      values: null
      required: false
      default: '1000'
      choices: []
    --trials:
      values: null
      required: false
      default: '4'
      choices: []
    --store:
      values: null
      required: false
      default: None
      choices: []
    --layout:
      values: null
      required: false
      default: None
      choices: []
    --devices:
      values: null
      required: false
      default: None
      choices: []
  hetccl bench moe:
    -h:
      values: 0
      required: false
      default: '''==SUPPRESS=='''
      choices: []
    --help:
      values: 0
      required: false
      default: '''==SUPPRESS=='''
      choices: []
    --mode:
      values: null
      required: false
      default: '''high_throughput'''
      choices: [high_throughput, low_latency]
    --tokens:
      values: null
      required: false
      default: None
      choices: []
    --hidden:
      values: null
      required: false
      default: '7168'
      choices: []
    --topk:
      values: null
      required: false
      default: '8'
      choices: []
    --experts:
      values: null
      required: false
      default: '256'
      choices: []
    --fp8:
      values: 0
      required: false
      default: 'False'
      choices: []
    --multiprocessors:
      values: null
      required: false
      default: None
      choices: []
    -n:
      values: null
      required: false
      default: '7'
      choices: []
    --iters:
      values: null
      required: false
      default: '7'
      choices: []
    --layout:
      values: null
      required: false
      default: None
      choices: []
    --devices:
      values: null
      required: false
      default: None
      choices: []
  hetccl doctor:
    -h:
      values: 0
      required: false
      default: '''==SUPPRESS=='''
      choices: []
    --help:
      values: 0
      required: false
      default: '''==SUPPRESS=='''
      choices: []
    argument 1:
      values: '?'
      required: false
      default: None
      choices: []
    --write:
      values: null
      required: false
      default: None
      choices: []
    --size:
      values: null
      required: false
      default: '''16M'''
      choices: []
    --all-pairs:
      values: 0
      required: false
      default: 'False'
      choices: []
  hetccl plan:
    -h:
      values: 0
      required: false
      default: '''==SUPPRESS=='''
      choices: []
    --help:
      values: 0
      required: false
      default: '''==SUPPRESS=='''
      choices: []
    argument 1:
      values: null
      required: true
      default: None
      choices: []
    -d:
      values: null
      required: false
      default: '''float32'''
      choices: [bfloat16, float16, float32, float64, int32, int64]
    --datatype:
      values: null
      required: false
      default: '''float32'''
      choices: [bfloat16, float16, float32, float64, int32, int64]
    -r:
      values: null
      required: false
      default: '0'
      choices: []
    --root:
      values: null
      required: false
      default: '0'
      choices: []
    --slot:
      values: null
      required: false
      default: None
      choices: []
    --plot:
      values: null
      required: false
      default: None
      choices: []
    argument 2:
      values: null
      required: true
      default: None
      choices: [all_gather, all_reduce, all_to_all, broadcast, gather, reduce, reduce_scatter, scatter]
    argument 3:
      values: null
      required: true
      default: None
      choices: []
    --rank:
      values: null
      required: false
      default: None
      choices: []
  hetccl simulate:
    -h:
      values: 0
      required: false
      default: '''==SUPPRESS=='''
      choices: []
    --help:
      values: 0
      required: false
      default: '''==SUPPRESS=='''
      choices: []
    argument 1:
      values: null
      required: true
      default: None
      choices: []
    -d:
      values: null
      required: false
      default: '''float32'''
      choices: [bfloat16, float16, float32, float64, int32, int64]
    --datatype:
      values: null
      required: false
      default: '''float32'''
      choices: [bfloat16, float16, float32, float64, int32, int64]
    -r:
      values: null
      required: false
      default: '0'
      choices: []
    --root:
      values: null
      required: false
      default: '0'
      choices: []
    --slot:
      values: null
      required: false
      default: None
      choices: []
    --plot:
      values: null
      required: false
      default: None
      choices: []
    argument 2:
      values: '?'
      required: false
      default: '''all_reduce'''
      choices: [all_gather, all_reduce, all_to_all, broadcast, gather, reduce, reduce_scatter, scatter]
    -b:
      values: null
      required: false
      default: '''4K'''
      choices: []
    --minbytes:
      values: null
      required: false
      default: '''4K'''
      choices: []
    -e:
      values: null
      required: false
      default: '''16G'''
      choices: []
    --maxbytes:
      values: null
      required: false
      default: '''16G'''
      choices: []
    -f:
      values: null
      required: false
      default: '4'
      choices: []
    --stepfactor:
      values: null
      required: false
      default: '4'
      choices: []
settings: [HETCCL_BULK_DSCP, HETCCL_DEBUG, HETCCL_DEVICE, HETCCL_DEVICE_MEMORY, HETCCL_DOMAIN, HETCCL_DUMP_DIR, HETCCL_HOST_MEMORY, HETCCL_IB_BULK_SL, HETCCL_IB_BULK_TC, HETCCL_IB_GID_INDEX, HETCCL_IB_HCA,
  HETCCL_IB_PYTHON, HETCCL_IB_SL, HETCCL_IB_TC, HETCCL_IB_TIMEOUT, HETCCL_LIBRARY, HETCCL_REDUCE, HETCCL_REQUIRE_DIRECT, HETCCL_SECRET, HETCCL_SOCKETS, HETCCL_SOCKET_IFNAME, HETCCL_THREADS, HETCCL_TOPOLOGY,
  HETCCL_TRAFFIC_CLASSES, HETCCL_TRANSPORT, HETCCL_WIRE_DTYPE]
