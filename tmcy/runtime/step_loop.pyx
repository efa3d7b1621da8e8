"""The loop that turns requests into steps, and steps into tokens."""

from libc.stdint cimport int64_t, uintptr_t
from libcpp.string cimport string
from libcpp.unordered_map cimport unordered_map
from libcpp.vector cimport vector

from tmcy.runtime.batch cimport PersistentBatch
from tmcy.runtime.metrics_board cimport Figures
from tmcy.runtime.phase cimport Phase
from tmcy.runtime.planner cimport Planner
from tmcy.runtime.progress cimport FAILED, LENGTH, NOT_FINITE, STOP, Progress, interruptions
from tmcy.runtime.records cimport Row, Sequence, Shape, ScheduledStep, certain_end
from tmcy.runtime.request_queue cimport RequestQueue
from tmcy.runtime.scheduler cimport Scheduler
from tmcy.runtime.signal_queue cimport SignalQueue
from tmcy.runtime.sync cimport Atomic, steady_nanoseconds


# The parts of a step, in order. A launch runs a set of them.
cpdef enum Stage:
    TARGET = 1  # positions, embeddings and the model's layers
    HEAD = 2  # logits
    VERIFY = 4  # sampling, which accepts the drafts that it agrees with
    DRAFT = 8  # drafts for the next step


# Everything that decides a launch's kernels and their arguments, and so the key of its graph. It has no padding.
cdef struct BatchDescriptor:
    int phase
    int stages
    Shape shape
    int drafts
    bint processed, logprobs, guided, adapters, outputs


cdef struct CapturedGraph:
    uintptr_t address
    int64_t last_step


cdef class StepLoop:
    """Runs on the engine's thread, without the GIL. With two phases it submits a step before it reads the last.

    It calls `host` for what only Python can do, and a steady decode step needs none of that:

        host.admit(phase)                requests wait and a slot is vacant
        host.copy_blocks(copies)         new sequences start from copies of others' blocks
        host.capture(descriptor)         a graph is new, and needed now or soon; returns its address
        host.destroy(address)            `max_graphs` are kept, and this is the least recently used
        host.launch(descriptor, rows)    the step is too large for a graph, or `rows` need the host in mid-pass
        host.constrain(phase, rows, n)   `rows`, of n, need masks; returns the slots that failed, and the late
        host.write_outputs(phase, rows)  after the step's kernels, the callers of `rows` want outputs
        host.release(slots)              requests with a grammar or arrays leave; returns those that overflowed

    A descriptor is a `BatchDescriptor`, a row a `Row` and a copy a `BlockCopy`, each as a dict.

    With `lockstep` it is one of several loops that must make the same steps. They do, given the same
    new requests and interruptions, so each turn calls `admit` and then

        host.agree(endings)              has this loop's (slot, Ending) pairs; returns the leader's
    """

    cdef object host
    cdef RequestQueue queue
    cdef SignalQueue signals
    cdef Scheduler scheduler
    cdef PersistentBatch batch
    cdef Planner planner
    cdef Figures* figures
    cdef vector[void*] phases
    cdef unordered_map[string, CapturedGraph] graphs
    cdef size_t max_graphs
    cdef string graph_key
    cdef vector[BatchDescriptor] foreseen  # graphs that a shrinking batch will need, the soonest last
    cdef int64_t capture_ns  # what the last capture took
    cdef int64_t step_ns  # how long the last step that was read kept the host waiting
    cdef int step_tokens  # and its size
    cdef vector[int64_t] ended
    cdef int64_t seen_news  # interruptions and admissions, when it last looked for interrupted requests
    cdef bint lockstep, called_python
    cdef Atomic halted
    cdef int64_t waited_ns

    def __cinit__(self, RequestQueue queue not None, SignalQueue signals not None, Scheduler scheduler not None,
                  Planner planner not None, *, bint lockstep=False, size_t max_graphs=96):
        self.lockstep, self.max_graphs = lockstep, max_graphs
        self.queue = queue
        self.signals = signals
        self.scheduler = scheduler
        self.batch = scheduler.batch
        self.figures = &scheduler.board.current
        self.planner = planner
        for phase in self.batch.phases:
            self.phases.push_back(<void*>phase)

    def run(self, host, *, bint until_idle=False):
        """Serve until the queue is interrupted, or if asked, until idle. Returns whether it is idle.

        An idle loop holds no request and has no work on the device. After an exception the loop
        must not run again.
        """
        self.host = host
        try:
            with nogil:
                self.scheduler.report()
                while not self.queue.interrupted.take():
                    if not self.is_idle() or self.queue.available.load():
                        self.turn()
                    elif until_idle:
                        break
                    else:
                        self.queue.wait()
        finally:
            self.host = None
        return self.is_idle()

    def follow(self, host):
        """Take one turn, as the leading loop has."""
        self.host = host
        try:
            with nogil:
                self.turn()
        finally:
            self.host = None

    def halt(self):
        """From any thread: the steps in flight are void, and the loop must raise instead of reading them."""
        self.halted.store(1)

    def report(self):
        """Publish the figures, after a change made between runs."""
        self.scheduler.report()

    cdef bint is_idle(self) noexcept nogil:
        return self.batch.order.empty() and self.batch.in_flight.empty()

    cdef int turn(self) except -1 nogil:
        """Submit one step if there is work, and read steps until a phase is free for the next."""
        cdef int64_t began = steady_nanoseconds()
        cdef int64_t admitted = self.batch.admitted
        cdef void* phase = self.phases[self.batch.steps_submitted % self.phases.size()]
        cdef ScheduledStep* step = &(<Phase>phase).step
        self.called_python, self.waited_ns = False, 0

        if self.lockstep or (self.queue.available.load() and not self.batch.vacant.empty()):
            self.admit((<Phase>phase).index)
        if self.lockstep:
            self.agree()
        else:
            self.end_interrupted()
        self.scheduler.schedule(step)
        if step.tokens or self.batch.admitted > admitted:  # a new request's state goes up even if it must wait
            self.submit(<Phase>phase)
            if not self.foreseen.empty() and self.can_hide_capture(step):
                self.capture_ahead()
            self.read_all_but(self.phases.size() - 1)
        else:
            self.read_all_but(0)
        self.retire()

        cdef int64_t busy_ns = steady_nanoseconds() - began - self.waited_ns
        self.figures.host_ns += busy_ns
        if step.tokens and step.shape.prefill_items == 0 and not self.called_python:
            self.figures.steady_steps += 1
            self.figures.steady_host_ns += busy_ns
        return self.announce()

    cdef int end_interrupted(self) except -1 nogil:
        cdef int slot, ending
        cdef int64_t news = interruptions() + self.batch.admitted  # a request may come already interrupted
        if news == self.seen_news:
            return 0
        self.seen_news = news
        for slot in self.batch.order:
            ending = (<Progress>self.batch.sequences[slot].progress).interruption.load()
            if ending:
                self.batch.c_end(slot, ending)
        return 0

    cdef int submit(self, Phase phase) except -1 nogil:
        """SETUP, FORWARD and FETCH."""
        cdef ScheduledStep* step = &phase.step
        cdef int model = TARGET | HEAD if step.samples else TARGET
        cdef int generation = VERIFY if step.samples else 0
        if step.tokens and (step.lookahead or step.samples and step.drafts):  # a drafter's cache must keep up
            generation |= DRAFT
        self.figures.steps += 1
        self.figures.overlapped_steps += not self.batch.in_flight.empty()
        self.batch.submit(phase)
        if step.tokens:
            self.planner.pack(phase)
        phase.c_upload()
        if not step.copies.empty():
            self.copy_blocks(step)
        if step.guided:
            # The masks depend on the previous step's tokens. The model's pass hides both reading and masking.
            self.launch(phase, model)
            self.read_all_but(1)
            self.constrain(phase)
            phase.c_upload()
            self.launch(phase, generation)
        elif step.tokens:
            self.launch(phase, model | generation)
        if step.has_outputs:
            if self.scheduler.policy.max_drafts:
                self.settle_positions(step)
            self.write_outputs(phase)
        return phase.c_fetch()

    cdef int settle_positions(self, ScheduledStep* step) except -1 nogil:
        """Read the steps before the newest, and replace the upper bounds in its rows by the true positions."""
        cdef size_t index
        self.read_all_but(1)
        for index in range(step.rows.size()):
            if step.rows[index].follows:
                step.rows[index].position = self.batch.sequences[step.rows[index].slot].keys.size() - 1
        return 0

    cdef int launch(self, Phase phase, int stages) except -1 nogil:
        cdef ScheduledStep* step = &phase.step
        cdef BatchDescriptor descriptor = BatchDescriptor(
            phase.index, stages, step.shape, 0, False, False, False, False, False
        )
        if stages & TARGET:
            descriptor.adapters = step.has_adapters
            descriptor.outputs = step.has_outputs and step.shape.prefill_items > 0  # a decode step is the same without
        if stages & VERIFY:
            descriptor.processed, descriptor.guided = step.processed, step.guided
            descriptor.logprobs, descriptor.drafts = step.logprob_entries > 0, step.drafts
        if step.eager:
            return self.launch_eagerly(step, descriptor)
        if not self.has_graph(descriptor):
            self.capture(descriptor)
        self.figures.graph_replays += 1
        cdef CapturedGraph* graph = &self.graphs[self.graph_key]
        graph.last_step = self.batch.steps_submitted
        return phase.replay(graph.address)

    cdef bint has_graph(self, BatchDescriptor descriptor) except -1 nogil:
        """It leaves the descriptor in `graph_key`."""
        self.graph_key.assign(<const char*>&descriptor, sizeof(descriptor))
        return self.graphs.count(self.graph_key)

    cdef bint can_hide_capture(self, const ScheduledStep* newest) noexcept nogil:
        """Whether two steps are queued that should outlast a capture, going by the one before them."""
        return (
            self.batch.in_flight.size() > 1
            and 8 * newest.tokens >= 7 * self.step_tokens
            and 3 * self.step_ns > 2 * self.capture_ns
        )

    cdef int capture_ahead(self) except -1 nogil:
        """Capture one foreseen graph. A small batch's steps are shorter than a capture, so it would stall for that."""
        cdef BatchDescriptor descriptor
        while not self.foreseen.empty():
            descriptor = self.foreseen.back()
            self.foreseen.pop_back()
            if self.graphs.size() < self.max_graphs // 2 and not self.has_graph(descriptor):
                return self.capture(descriptor)
        return 0

    cdef int foresee(self, BatchDescriptor descriptor) except -1 nogil:
        """After a decode graph come its twin for the next phase, and the bucket below. Ranks must capture alike."""
        cdef BatchDescriptor below = descriptor
        if self.lockstep or descriptor.shape.prefill_items or self.graphs.size() >= self.max_graphs // 2:
            return 0
        if descriptor.shape.rows > 1:
            below.shape = self.planner.bucket_below(descriptor.shape)
            self.foreseen.push_back(below)
        descriptor.phase = (descriptor.phase + 1) % self.phases.size()
        self.foreseen.push_back(descriptor)
        return 0

    cdef int read_all_but(self, size_t count) except -1 nogil:
        """UPDATE, until only `count` steps are in flight."""
        cdef int64_t began
        while self.batch.in_flight.size() > count:
            began = steady_nanoseconds()
            (<Phase>self.batch.in_flight.front()).c_wait()
            self.step_ns = steady_nanoseconds() - began
            self.step_tokens = (<Phase>self.batch.in_flight.front()).step.tokens
            self.waited_ns += self.step_ns
            if self.halted.load():
                raise RuntimeError("the step was abandoned")
            self.batch.c_update()
        return 0

    cdef int retire(self) except -1 nogil:
        """DEL for the ended sequences that no step in flight names."""
        cdef int slot
        cdef Sequence* sequence
        self.scheduler.reclaim()
        self.batch.c_retire()
        for slot in self.batch.leaving:
            sequence = &self.batch.sequences[slot]
            if sequence.guided or sequence.eager_until or sequence.outputs_until:
                return self.release()
        return 0

    cdef int announce(self) except -1 nogil:
        """Publish the figures before the endings, so that whoever sees a request end sees its resources back."""
        cdef int slot
        cdef Sequence* sequence
        self.scheduler.report()
        for slot in self.batch.leaving:
            sequence = &self.batch.sequences[slot]
            self.ended.push_back((<Progress>sequence.progress).ticket)
            (<Progress>sequence.progress).c_end(sequence.ending)
        self.signals.post(self.batch.advanced, self.ended)
        return 0

    # The calls into Python.

    cdef int admit(self, int phase) except -1 with gil:
        self.called_python = True
        self.host.admit(phase)
        return 0

    cdef int agree(self) except -1 with gil:
        cdef int slot, ending
        endings = []
        for slot in self.batch.order:
            ending = (<Progress>self.batch.sequences[slot].progress).interruption.load()
            if ending and not self.batch.sequences[slot].ending:
                endings.append((slot, ending))
        for slot, ending in self.host.agree(endings):
            self.batch.c_end(slot, ending)
        return 0

    cdef int copy_blocks(self, ScheduledStep* step) except -1 with gil:
        self.called_python = True
        self.host.copy_blocks(step.copies)
        return 0

    cdef int capture(self, BatchDescriptor descriptor) except -1 with gil:
        cdef int64_t began = steady_nanoseconds()
        self.called_python = True
        if self.graphs.size() >= self.max_graphs:
            _, key, address = min([(each.second.last_step, each.first, each.second.address) for each in self.graphs])
            self.graphs.erase(<string>key)
            self.host.destroy(address)
        cdef uintptr_t graph = self.host.capture(descriptor)
        self.graphs[self.graph_key] = CapturedGraph(graph, self.batch.steps_submitted)
        self.figures.graph_captures += 1
        self.capture_ns = steady_nanoseconds() - began
        return self.foresee(descriptor)

    cdef int launch_eagerly(self, ScheduledStep* step, BatchDescriptor descriptor) except -1 with gil:
        cdef Row row
        self.called_python = True
        rows = [row for row in step.rows if row.position < self.batch.sequences[row.slot].eager_until]
        self.host.launch(descriptor, rows)
        return 0

    cdef int constrain(self, Phase phase) except -1 with gil:
        cdef Row* row
        cdef Sequence* sequence
        cdef size_t index
        self.called_python = True
        rows, indices = [], {}
        for index in range(phase.step.rows.size()):
            row = &phase.step.rows[index]
            sequence = &self.batch.sequences[row.slot]
            if row.samples and sequence.guided and not sequence.ending:
                rows.append(row[0])
                indices[row.slot] = index
        failed, late = self.host.constrain(phase.index, rows, phase.step.rows.size())
        for slot in failed:
            self.batch.c_end(slot, FAILED)
        for slot in late:
            self.scheduler.postpone_sample(&phase.step.rows[indices[slot]])
        return 0

    cdef int write_outputs(self, Phase phase) except -1 with gil:
        cdef Row row
        cdef Sequence* sequence
        self.called_python = True
        rows = []
        for row in phase.step.rows:
            sequence = &self.batch.sequences[row.slot]
            if not sequence.ending and row.position < sequence.outputs_until:
                rows.append(row)
                sequence.outputs_from = max(sequence.outputs_from, certain_end(&row))
        self.host.write_outputs(phase.index, rows)
        return 0

    cdef int release(self) except -1 with gil:
        cdef int slot
        self.called_python = True
        for slot in self.host.release(self.batch.leaving):
            if self.batch.sequences[slot].ending in (STOP, LENGTH):
                self.batch.sequences[slot].ending = NOT_FINITE
        return 0
