# What remove_synchronisations.py takes out of hetccl, by file, and the test that must then fail.
# `remove` must occur once; `before` picks the occurrence that this text follows. It is replaced
# by `instead`, or else by `pass`.

executor/stream.py:
  - remove: halves.sent = stream.record_event()
    instead: halves.sent = self.backend.record_event()
    fails: test_a_caller_may_change_its_inputs_after_send_only
  - remove: stream.wait_stream(callers)
    fails: test_one_program[cuda-async_calls]
  - remove: stream.wait_event(start)
    fails: test_one_program[cuda-calls_during_a_receive]
  - remove: None if callers else self.backend.record_event()
    instead: None
    fails: test_one_program[cuda-calls_during_a_receive]
  - remove: self._executor.backend.wait_event(self.end)
    before: if self._executor.bound_for_host
    fails: test_one_program[cuda-async_calls]
  - remove: self._executor.backend.wait_event(self.end)
    before: return
    fails: test_one_program[cuda-a_future_for_a_call_on_the_callers_stream]
  - remove: stream.wait_event(self._last_end)
    fails: test_one_program[cuda-a_call_after_an_async_one_on_another_stream]
  - remove: _core.queue_call(stream.signals.wait, stream.handle, self.finished_on_device, last)
    fails: test_one_program[cuda-a_call_after_a_blocking_one_on_another_stream]
  - remove: stream.record_event()
    before: def follow_overlapping
    instead: None
    fails: test_replays_keep_their_order_on_several_streams[False]
  - remove: self._follow_last_call(stream, first)
    fails: test_replays_keep_their_order_on_several_streams[True]
  - remove: super().follow_overlapping(tensors, has_stand_ins)
    fails: test_one_program[cuda-a_staged_call_on_the_result_of_an_async_one]
  - remove: graph.follow(stream)
    fails: test_the_edges_of_a_graph
  - remove: stream.record_event()
    before: def run_script
    instead: start or self.backend.record_event()
    fails: test_one_program[cuda-async_calls]
  - remove: self._block(self.ended, limit)
    fails: test_one_program[cuda-cpu_tensors]
  - remove: self._block(self.ended, math.inf)
    fails: test_one_program[cuda-futures_during_a_receive]
  - remove: self._executor.copy_back_to_host(self)
    before: self.health.check()
    fails: test_one_program[cuda-cpu_outputs_before_a_later_blocking_call]
  - remove: self.copy_back_to_host()
    fails: test_one_program[cuda-cpu_outputs_before_a_later_blocking_call]
  - remove: self.in_flight.append(call)
    fails: test_one_program[cuda-dropped_works]
  - remove: not self.wait_finished(self._last_number, SLICE_SECONDS)
    instead: 'False'
    fails: test_one_program[cuda-a_group_destroyed_under_its_last_call]
  - remove: stream.current(),
    before: torch.inference_mode()
    instead: ''
    fails: test_one_program[cuda-folds_by_torchs_kernels]
  - remove: and self.backend.is_active()
    instead: ''
    fails: test_one_program[cuda-calls_from_a_thread_on_another_card]
  - remove: _core.streams_must_not_wait(self.backend.isolates_streams)
    instead: 'False'
    fails: test_an_open_send_defers_collectives
  - remove: self._await_turn(ahead)
    fails: test_async_calls_on_two_groups_during_a_receive[eight-queues-two-domains]
  - remove: self._await_turn(calls_ahead())
    before: self.libraries.join
    fails: test_a_groups_first_call_comes_after_the_calls_before_it[cuda]

executor/captured.py:
  - remove: self._backend.wait_event(self._end())
    fails: test_the_edges_of_a_graph
  - remove: stream.wait_stream(callers)
    fails: test_the_edges_of_a_graph

device/graph.py:
  - remove: stream.wait_event(self._last[1])
    fails: test_the_edges_of_a_graph
  - remove: stream.record_event()
    instead: None
    fails: test_the_edges_of_a_graph

p2p/captured.py:
  - remove: graph.own_stream().wait_stream(callers)
    fails: test_the_edges_of_a_graph

executor/base.py:
  - remove: call.wait(math.inf)
    fails: test_one_program[cuda-a_staged_call_on_the_result_of_an_async_one]

executor/device_fold.py:
  - remove: .copy_(data)
    instead: .copy_(data, non_blocking=True)
    fails: test_one_program[ascend-folds_by_torchs_kernels]

executor/overlap.py:
  - remove: stream.record_event()
    instead: second.record_event()
    fails: test_sections_that_conflict_keep_their_order[set_stream]
  - remove: side.wait_event(start)
    fails: test_sections_that_conflict_keep_their_order[set_stream]
  - remove: self._streams[role].wait_event(sections[count - 1][0])
    fails: test_copies_overlap_the_library_and_keep_their_order
  - remove: self._streams[role].record_event()
    instead: self._streams[SENDING].record_event()
    fails: test_sections_that_conflict_keep_their_order[set_stream]
  - remove: self._streams[SENDING].wait_event(sections[-1][0])
    fails: test_copies_overlap_the_library_and_keep_their_order

executor/torch_steps.py:
  - remove: self._workspace.tensor()
    fails: test_copies_overlap_the_library_and_keep_their_order
  - remove: overlap.end_batch()
    fails: test_copies_overlap_the_library_and_keep_their_order
  - remove: memory_of_step(step, binding, words[2:], counts)
    instead: ()
    fails: test_the_library_waits_for_slow_copies_of_its_memory

executor/libraries.py:
  - remove: stream.synchronize()
    fails: test_a_communicator_is_warm_before_the_first_call_is_queued
  - remove: work.wait()
    fails: test_hccl_runs_on_a_stream_of_its_own

comm/launcher.py:
  - remove: executor.follow_overlapping(tensors, needs_any)
    fails: test_one_program[cuda-a_staged_call_on_the_result_of_an_async_one]
  - remove: executor.follow_overlapping(tensors[:count], has_stand_ins=True)
    fails: test_one_program[cuda-an_exchange_in_place_on_the_result_of_an_async_call]

comm/communicator.py:
  - remove: self._launcher.executor.follow_overlapping([target, source], has_stand_ins=True)
    fails: test_one_program[cuda-an_uneven_gather_of_the_result_of_an_async_call]

executor/futures.py:
  - remove: devices=self._device.future_devices()
    instead: ''
    fails: test_one_program[cuda-futures]

p2p/transfer.py:
  - remove: mailbox.streams.backend.wait_event(stream.record_event())
    fails: test_waits_only_order_streams[ipc]
  - remove: stream.synchronize()
    fails: test_one_program[cuda-strided_sends_and_receives]
  - remove: mailbox.streams.backend.is_active()
    instead: 'True'
    fails: test_one_program[cuda-calls_from_a_thread_on_another_card]

p2p/mailbox.py:
  - remove: start and start.stream
    instead: None
    fails: test_one_program[cuda-sends_and_receives]

p2p/streams.py:
  - remove: self.backend.record_event()
    instead: self._stream.record_event()
    fails: test_one_program[ascend-sends_and_receives]
  - remove: self._stream.record_event()
    instead: 'type('''', (), {''query'': lambda self: True})()'
    fails: test_one_program[ascend-sends_and_receives]
  - remove: event.query()
    instead: 'True'
    fails: test_one_program[ascend-sends_and_receives]

device/event.py:
  - remove: stream.record_event()
    instead: type(stream.record_event())()
    fails: test_one_program[cuda-async_calls]
  - remove: self.event.record(stream)
    fails: test_one_program[cuda-async_calls]
  - remove: self.event.query()
    instead: 'True'
    fails: test_one_program[ascend-sends_and_receives]

device/stream.py:
  - remove: event.event.wait(self._stream)
    fails: test_one_program[ascend-async_calls]
  - remove: self._reused_event.event.record(other._stream)
    fails: test_one_program[cuda-async_calls]
  - remove: self._reused_event.event.wait(self._stream)
    fails: test_one_program[cuda-async_calls]
  - remove: self._stream.synchronize()
    fails: test_one_program[cuda-strided_sends_and_receives]
  - remove: recorded.event.synchronize()
    fails: test_one_program[ascend-async_calls]

backend.py:
  - remove: self._runtime.current_stream(self.device).wait_event(event.event)
    fails: test_a_backend_with_only_torchs_events_that_can_abort

backends/gpu.py:
  - remove: self.callers_stream().wait_event(event)
    fails: test_one_program[cuda-async_calls]
  - remove: self.callers_stream().record_event()
    instead: self._wrap(torch.cuda.Stream()).record_event()
    fails: test_one_program[cuda-calls_from_a_side_stream]

kv/copier.py:
  - remove: self._stream.wait_event(event)
    fails: test_kv_is_copied_after_its_producer_and_before_its_consumer
  - remove: self._stream.synchronize()
    fails: test_kv_is_copied_after_its_producer_and_before_its_consumer
  - remove: self._backend.record_event()
    instead: None
    fails: test_kv_is_copied_after_its_producer_and_before_its_consumer

kv/engine/copiers.py:
  - remove: self._backend.record_event()
    instead: None
    fails: test_an_endpoint_copies_after_the_callers_work_and_before_a_result_or_its_close
  - remove: self._stream.record_event()
    instead: None
    fails: test_an_endpoint_copies_after_the_callers_work_and_before_a_result_or_its_close
  - remove: event.query()
    instead: 'True'
    fails: test_an_endpoint_copies_after_the_callers_work_and_before_a_result_or_its_close
  - remove: self._stream.synchronize()
    fails: test_an_endpoint_copies_after_the_callers_work_and_before_a_result_or_its_close

kv/engine/loop.py:
  - remove: batch[0].query()
    instead: 'True'
    fails: test_an_endpoint_copies_after_the_callers_work_and_before_a_result_or_its_close

kv/load_task.py:
  - remove: copier.record_event()
    before: ','
    instead: copier._stream.record_event()
    fails: test_kv_is_copied_after_its_producer_and_before_its_consumer
  - remove: resources.copier.record_event()
    instead: resources.copier._stream.record_event()
    fails: test_kv_is_copied_after_its_producer_and_before_its_consumer

kv/peer.py:
  - remove: self._engine.start([task], event)
    instead: self._engine.start([task], None)
    fails: test_kv_is_copied_after_its_producer_and_before_its_consumer

transports/rdma/copier_main.py:
  - remove: stream.synchronize()
    fails: test_slots_in_device_memory_go_over_tcp[cuda:1 cpu]

discovery/ipc_trial.py:
  - remove: backend.record_event()
    instead: None
    fails: test_a_failed_trial_unmaps_a_sample_only_once_the_device_has_ended_its_work
  - remove: not written.query()
    instead: 'False'
    fails: test_a_failed_trial_unmaps_a_sample_only_once_the_device_has_ended_its_work

moe/fixed_buffers.py:
  - remove: self._backend.wait_event(halves.sent)
    fails: test_a_caller_may_change_its_inputs_after_send_only
  - remove: self._backend.wait_event(last_use)
    fails: test_low_latency_buffers_pass_from_one_stream_to_another
  - remove: self._backend.record_event()
    instead: None
    fails: test_low_latency_buffers_pass_from_one_stream_to_another

moe/deep_ep_events.py:
  - remove: self._runtime.current_stream().wait_event(self._event.event)
    fails: test_deep_eps_event_orders_another_stream

balance/stopwatch.py:
  - remove: torch.get_device_module(self._device).synchronize(self._device)
    fails: test_the_stopwatch_counts_work_that_is_still_queued

# These are not synchronisations, but show that the kernel's source is what runs.
backends/stage.cu:
  - remove: __fadd_rn
    before: (total[k]
    instead: __fmul_rn
    fails: test_the_sums_source_rounds_as_the_host_does[none]
  - remove: __fadd_rn
    before: (a[k]
    instead: __fmul_rn
    fails: test_the_sums_source_rounds_as_the_host_does[bf16]
  - remove: + (bits >> 16 & 1)
    instead: ''
    fails: test_the_sums_source_rounds_as_the_host_does[none]
