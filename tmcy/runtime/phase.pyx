"""One step's way to the device and back."""


cdef class Phase:
    """The transfers and events of one step in flight. Its buffers are free again when `wait` returns.

    Three streams keep the copies out of the kernels' way:

        upload:    plan ── uploaded
        compute:              └─ kernels ── computed
        download:                              └─ results ── downloaded ── host

    Args:
        uploads: what modules add to it goes up before the step's kernels.
        events: three of its own.
        sampled, logprobs: the `Mirror`s of the results that UPDATE reads.
    """

    def __cinit__(self, int index, Driver driver not None, BatchCopy uploads not None, *, events, sampled, logprobs):
        self.index = index
        self.driver = driver
        self.uploads = uploads
        self.fetches = BatchCopy(driver)
        self.uploaded, self.computed, self.downloaded = [event.ptr for event in events]
        self.sampled = <SampledToken*><uintptr_t>sampled.host.ctypes.data
        self.logprobs = <Logprob*><uintptr_t>logprobs.host.ctypes.data
        self.owners = [events, sampled, logprobs]

    def use_streams(self, uintptr_t upload, uintptr_t compute, uintptr_t download):
        """They may all be one stream."""
        self.upload_stream, self.compute_stream, self.download_stream = upload, compute, download

    def declare_download(self, mirror, TransferSize size):
        """Have each FETCH copy the first records of a `Mirror` to the host. Its first axis counts them."""
        self.owners.append(mirror)
        records, record_bytes = len(mirror.host), mirror.host.strides[0]
        self.downloads.push_back(
            DeclaredDownload(mirror.host_address, mirror.device_address, records, record_bytes, size)
        )

    def upload(self):
        self.c_upload()

    def fetch(self):
        self.c_fetch()

    cdef int c_upload(self) except -1 nogil:
        """Send what is pending, ahead of the kernels to come."""
        self.uploads.c_run(self.upload_stream)
        self.driver.c_record(self.uploaded, self.upload_stream)
        return self.driver.c_wait(self.compute_stream, self.uploaded)

    cdef int replay(self, uintptr_t graph) except -1 nogil:
        return self.driver.c_replay(graph, self.compute_stream)

    cdef int c_fetch(self) except -1 nogil:
        """Queue the declared downloads, to start when the kernels queued so far have ended."""
        cdef DeclaredDownload download
        cdef size_t records
        self.driver.c_record(self.computed, self.compute_stream)
        self.driver.c_wait(self.download_stream, self.computed)
        for download in self.downloads:
            if download.size == PER_SAMPLE:
                records = self.step.samples
            elif download.size == PER_LOGPROB:
                records = self.step.logprob_entries
            else:
                records = download.records if self.step.has_outputs else 0
            self.fetches.c_add(download.host, download.device, records * download.record_bytes)
        self.fetches.c_run(self.download_stream)
        return self.driver.c_record(self.downloaded, self.download_stream)

    cdef int c_wait(self) except -1 nogil:
        """Block until the downloads have ended. While serving, the host waits nowhere else."""
        self.driver.c_synchronize(self.downloaded)
        self.uploads.c_recycle()
        return 0
