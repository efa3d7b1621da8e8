"""The loop that turns requests into steps, and steps into tokens."""

from libc.stdint cimport int32_t, int64_t, uintptr_t
from libcpp.map cimport map
from libcpp.pair cimport pair
from libcpp.vector cimport vector

from tmcy.runtime.batch_table cimport BatchTable
from tmcy.runtime.metrics_board cimport Figures
from tmcy.runtime.phase cimport Phase
from tmcy.runtime.planner cimport Planner
from tmcy.runtime.progress cimport FAILED, LENGTH, NOT_FINITE, Progress
from tmcy.runtime.records cimport Chunk, Sequence, Step
from tmcy.runtime.request_queue cimport RequestQueue
from tmcy.runtime.scheduler cimport Scheduler
from tmcy.runtime.signal_queue cimport SignalQueue
from tmcy.runtime.sync cimport Atomic, steady_nanoseconds

ctypedef pair[int64_t, int64_t] GraphKey

# The halves of a step. They are launched apart when grammar masks come between them.
cdef enum:
    MODEL = 1
    SAMPLING = 2


cdef class StepLoop:
    """Runs on the engine's thread, without the GIL. With two phases it submits a step before it reads the last.

    It calls `host` for what only Python can do, and a steady decode step needs none of that:

        host.admit(phase)                    requests wait and a slot is vacant
        host.capture(phase, launch)          a graph is needed for the first time; returns its address
        host.launch(phase, launch, chunks)   the step is too large for a graph, or has embeddings
        host.tap(phase, chunks)              after the step's kernels, some rows want outputs
        host.constrain(phase, rows)          guided rows need masks; returns the slots whose grammar failed
        host.release(slots)                  requests with a grammar or tensors leave

    `launch` is a shape (tokens, decode items, prefill items, samples) and then five flags: model,
    sampling, processed, logprobs and guided. `chunks` has (slot, token, position, count, tapped,
    sample), and `rows` has (row of logits, slot).

    With `lockstep` it is one of several loops that must make the same steps. They do, given the same
    newcomers and interruptions, so each turn calls `admit` and then

        host.agree(endings)                  has this loop's (slot, Ending) pairs; returns the leader's
    """

    cdef object host
    cdef RequestQueue queue
    cdef SignalQueue signals
    cdef Scheduler scheduler
    cdef BatchTable table
    cdef Planner planner
    cdef Figures* figures
    cdef tuple owned_phases
    cdef vector[void*] phases
    cdef map[GraphKey, uintptr_t] graphs
    cdef int64_t steps_read
    cdef vector[int] leaving
    cdef vector[void*] leavers
    cdef vector[int64_t] advanced, ended
    cdef bint lockstep, called_python
    cdef Atomic halted
    cdef int64_t waited_ns

    def __cinit__(self, RequestQueue queue not None, SignalQueue signals not None, Scheduler scheduler not None,
                  Planner planner not None, phases, *, bint lockstep=False):
        self.lockstep = lockstep
        self.queue = queue
        self.signals = signals
        self.scheduler = scheduler
        self.table = scheduler.table
        self.figures = &scheduler.board.draft
        self.planner = planner
        self.owned_phases = tuple(phases)
        for phase in self.owned_phases:
            self.phases.push_back(<void*><Phase?>phase)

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
        return self.table.order.empty() and self.steps_read == self.table.next_step

    cdef void* phase_of(self, int64_t step) noexcept nogil:
        return self.phases[step % self.phases.size()]

    cdef int turn(self) except -1 nogil:
        """Submit one step if there is work, and read steps until a phase is free for the next."""
        cdef int64_t began = steady_nanoseconds()
        cdef int64_t submitted = self.table.next_step
        cdef int64_t admitted = self.table.admitted
        cdef Step* step = &(<Phase>self.phase_of(submitted)).step
        self.called_python, self.waited_ns = False, 0

        if self.lockstep or (self.queue.available.load() and not self.table.vacant.empty()):
            self.admit(submitted % self.phases.size())
        if self.lockstep:
            self.agree()
        else:
            self.end_interrupted()
        self.scheduler.schedule(step)
        if step.tokens or self.table.admitted > admitted:  # a newcomer's state goes up even if it must wait
            self.submit(<Phase>self.phase_of(submitted))
            self.read_until(submitted + 2 - self.phases.size())
        else:
            self.read_until(submitted)
        self.retire()

        cdef int64_t busy_ns = steady_nanoseconds() - began - self.waited_ns
        self.figures.host_ns += busy_ns
        if step.tokens and step.shape.prefill_items == 0 and not self.called_python:
            self.figures.steady_steps += 1
            self.figures.steady_host_ns += busy_ns
        return self.announce()

    cdef int end_interrupted(self) except -1 nogil:
        cdef int slot, ending
        cdef Sequence* sequence
        for slot in self.table.order:
            sequence = &self.table.sequences[slot]
            ending = (<Progress>sequence.progress).interruption.load()
            if ending and not sequence.ending:
                self.scheduler.end(sequence, ending)
        return 0

    cdef int submit(self, Phase phase) except -1 nogil:
        cdef Step* step = &phase.step
        self.figures.steps += 1
        self.figures.overlapped_steps += self.steps_read < self.table.next_step
        phase.upload(self.planner.pack(step, phase.plan.host) if step.tokens else 0)
        if step.guided:
            # The masks depend on the previous draws. The model pass hides both reading and masking.
            self.launch(phase, MODEL)
            self.read_until(self.table.next_step)
            self.constrain(phase)
            phase.upload(0)
            self.launch(phase, SAMPLING)
        elif step.tokens:
            self.launch(phase, MODEL | SAMPLING if step.samples else MODEL)
        if step.tapped:
            self.tap(phase)
        phase.download()
        self.table.next_step += 1
        return 0

    cdef int launch(self, Phase phase, int halves) except -1 nogil:
        cdef Step* step = &phase.step
        if step.eager:
            return self.launch_eagerly(phase, halves)
        cdef GraphKey key = graph_key(step, phase.index, halves)
        if not self.graphs.count(key):
            self.capture(phase, halves, key)
        self.figures.graph_replays += 1
        return phase.replay(self.graphs[key])

    cdef int read_until(self, int64_t count) except -1 nogil:
        while self.steps_read < count:
            self.read(<Phase>self.phase_of(self.steps_read))
            self.steps_read += 1
        return 0

    cdef int read(self, Phase phase) except -1 nogil:
        """Wait for a step's download, and give its draws to their requests."""
        cdef int64_t began = steady_nanoseconds()
        phase.wait()
        self.waited_ns += steady_nanoseconds() - began
        if self.halted.load():
            raise RuntimeError("the step was abandoned")
        cdef Chunk chunk
        cdef Sequence* sequence
        cdef int end
        for chunk in phase.step.chunks:
            sequence = &self.table.sequences[chunk.slot]
            if sequence.ending:  # it ended after this step was submitted
                continue
            end = chunk.position + chunk.count
            if chunk.tapped < end:
                (<Progress>sequence.progress).reached.store(end)
            if chunk.sample >= 0:
                self.accept(sequence, phase.draws.host + 2 * chunk.sample, phase.logprobs.host + 2 * chunk.logprobs_at)
            elif end == sequence.max_length:
                self.scheduler.end(sequence, LENGTH)
        return 0

    cdef int accept(self, Sequence* sequence, const int32_t* draw, const int32_t* logprobs) except -1 nogil:
        cdef int32_t token = draw[0], ending = draw[1]
        if ending < NOT_FINITE:
            sequence.keys.push_back(token)
            (<Progress>sequence.progress).append(token, logprobs, sequence.logprobs)
            self.figures.generated_tokens += 1
            if not ending and <int>sequence.keys.size() == sequence.max_length:
                ending = LENGTH
        if ending:
            self.scheduler.end(sequence, ending)
        elif (<Progress>sequence.progress).watched.load():
            self.advanced.push_back((<Progress>sequence.progress).ticket)
        return 0

    cdef int retire(self) except -1 nogil:
        """Vacate the slots of ended sequences that no step in flight names."""
        cdef int slot
        cdef Sequence* sequence
        cdef bint modules_hold_some = False
        for slot in self.table.order:
            sequence = &self.table.sequences[slot]
            if sequence.ending and sequence.last_step < self.steps_read:
                self.leaving.push_back(slot)
                self.leavers.push_back(sequence.progress)
                if sequence.guided or sequence.patched_until > 0 or sequence.tapped_until > 0:
                    modules_hold_some = True
        if modules_hold_some:
            self.release()
        if not self.leaving.empty():
            self.table.remove(self.leaving)
        return 0

    cdef int announce(self) except -1 nogil:
        """Publish the figures before the endings, so that whoever sees a request end sees its resources back."""
        cdef size_t index
        self.scheduler.report()
        for index in range(self.leaving.size()):
            self.ended.push_back((<Progress>self.leavers[index]).ticket)
            (<Progress>self.leavers[index]).c_end(self.table.sequences[self.leaving[index]].ending)
        self.leaving.clear()
        self.leavers.clear()
        self.signals.post(self.advanced, self.ended)
        return 0

    # The calls into Python.

    cdef int admit(self, int phase) except -1 with gil:
        self.called_python = True
        self.host.admit(phase)
        return 0

    cdef int agree(self) except -1 with gil:
        cdef int slot, ending
        endings = []
        for slot in self.table.order:
            ending = (<Progress>self.table.sequences[slot].progress).interruption.load()
            if ending and not self.table.sequences[slot].ending:
                endings.append((slot, ending))
        for slot, ending in self.host.agree(endings):
            self.scheduler.end(&self.table.sequences[slot], ending)
        return 0

    cdef int capture(self, Phase phase, int halves, GraphKey key) except -1 with gil:
        self.called_python = True
        cdef uintptr_t graph = self.host.capture(phase.index, describe(&phase.step, halves))
        self.graphs[key] = graph
        self.figures.graph_captures += 1
        return 0

    cdef int launch_eagerly(self, Phase phase, int halves) except -1 with gil:
        self.called_python = True
        self.host.launch(phase.index, describe(&phase.step, halves), self.exchanging_chunks(&phase.step))
        return 0

    cdef int tap(self, Phase phase) except -1 with gil:
        self.called_python = True
        self.host.tap(phase.index, self.exchanging_chunks(&phase.step))
        return 0

    cdef list exchanging_chunks(self, Step* step):
        """Those of running sequences that may have embeddings or outputs."""
        cdef Chunk chunk
        cdef Sequence* sequence
        chunks = []
        for chunk in step.chunks:
            sequence = &self.table.sequences[chunk.slot]
            if not sequence.ending and chunk.position < max(sequence.patched_until, sequence.tapped_until):
                chunks.append((chunk.slot, chunk.token, chunk.position, chunk.count, chunk.tapped, chunk.sample))
        return chunks

    cdef int constrain(self, Phase phase) except -1 with gil:
        cdef Chunk chunk
        cdef Sequence* sequence
        self.called_python = True
        rows = []
        for chunk in phase.step.chunks:
            sequence = &self.table.sequences[chunk.slot]
            if chunk.sample >= 0 and sequence.guided and not sequence.ending:
                rows.append((chunk.sample, chunk.slot))
        for slot in self.host.constrain(phase.index, rows):
            self.scheduler.end(&self.table.sequences[slot], FAILED)
        return 0

    cdef int release(self) except -1 with gil:
        self.called_python = True
        self.host.release(self.leaving)
        return 0


cdef int flags(Step* step, int halves) noexcept nogil:
    """Bits for model, sampling, processed, logprobs and guided. The last three matter only to sampling."""
    if not halves & SAMPLING:
        return halves
    return halves | step.processed << 2 | (step.logprob_entries > 0) << 3 | step.guided << 4


cdef GraphKey graph_key(Step* step, int phase, int halves) noexcept nogil:
    cdef GraphKey key
    key.first = (<int64_t>step.shape.tokens << 32) + step.shape.decode_items
    key.second = (<int64_t>step.shape.samples << 32) + (step.shape.prefill_items << 8)
    key.second += phase << 5 | flags(step, halves)
    return key


cdef tuple describe(Step* step, int halves):
    shape = step.shape.tokens, step.shape.decode_items, step.shape.prefill_items, step.shape.samples
    return (*shape, *[bool(flags(step, halves) >> bit & 1) for bit in range(5)])
