"""One step's way to the device and back."""


cdef class Phase:
    """The buffers and events of one step in flight. They are free again when `wait` returns.

    Three streams keep the copies out of the kernels' way:

        upload:    plan ── uploaded
        compute:              └─ kernels ── computed
        download:                              └─ draws ── downloaded ── host

    Args:
        uploads: what modules add to it goes up with the plan.
        streams: the upload, compute and download streams.
        events: three of its own.
        plan, draws, logprobs: each a pinned int32 array and the device address that it mirrors.
    """

    def __cinit__(self, int index, Driver driver not None, BatchCopy uploads not None, *, streams, events, plan, draws,
                  logprobs):
        self.index = index
        self.driver = driver
        self.uploads = uploads
        self.downloads = BatchCopy(driver)
        self.upload_stream, self.compute_stream, self.download_stream = [stream.ptr for stream in streams]
        self.uploaded, self.computed, self.downloaded = [event.ptr for event in events]
        self.plan = mirror(plan[0], plan[1])
        self.draws = mirror(draws[0], draws[1])
        self.logprobs = mirror(logprobs[0], logprobs[1])
        self.owners = streams, events, plan, draws, logprobs

    cdef int upload(self, size_t plan_size) except -1 nogil:
        """Send the plan's first int32s and whatever else is pending, ahead of the kernels to come."""
        self.uploads.c_add(self.plan.device, <uintptr_t>self.plan.host, plan_size * sizeof(int32_t))
        self.uploads.c_run(self.upload_stream)
        self.driver.c_record(self.uploaded, self.upload_stream)
        return self.driver.c_wait(self.compute_stream, self.uploaded)

    cdef int replay(self, uintptr_t graph) except -1 nogil:
        return self.driver.c_replay(graph, self.compute_stream)

    cdef int download(self) except -1 nogil:
        """Fetch the step's draws and logprobs once the kernels queued so far have ended."""
        cdef size_t pair = 2 * sizeof(int32_t)
        self.driver.c_record(self.computed, self.compute_stream)
        self.driver.c_wait(self.download_stream, self.computed)
        self.downloads.c_add(<uintptr_t>self.draws.host, self.draws.device, self.step.samples * pair)
        self.downloads.c_add(<uintptr_t>self.logprobs.host, self.logprobs.device, self.step.logprob_entries * pair)
        self.downloads.c_run(self.download_stream)
        return self.driver.c_record(self.downloaded, self.download_stream)

    cdef int wait(self) except -1 nogil:
        """Block until the download has ended. While serving, the host waits nowhere else."""
        self.driver.c_synchronize(self.downloaded)
        self.uploads.c_recycle()
        return 0


cdef Mirror mirror(int32_t[::1] host, uintptr_t device) except *:
    return Mirror(&host[0], device)
