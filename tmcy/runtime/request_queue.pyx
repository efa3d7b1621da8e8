"""The requests that wait for a slot."""

from cython.operator cimport dereference
from libcpp.vector cimport vector


cdef class RequestQueue:
    """A bounded queue of tickets, by priority and then lowest first, on which the idle step loop sleeps.

    Whoever gets a ticket out, by `take` or by `remove`, is the one who must end its request. Every
    operation is logarithmic in the queue's length.
    """

    def __cinit__(self, size_t capacity):
        self.capacity = capacity

    @property
    def arrivals(self):
        """How many tickets have been pushed and not removed: those waiting, and those ever taken."""
        return self.accepted

    @property
    def preparing(self):
        """How many tickets wait for `promote`."""
        return self.unready.size()

    def push(self, int64_t ticket, size_t nbytes, *, int64_t priority=0, bint ready=True):
        """Add a request whose ADD will stage `nbytes`. False if the queue is full.

        One that is not `ready` holds its place, but is passed over until `promote`.
        """
        self.guard.lock()
        cdef bint has_room = self.ready.size() + self.unready.size() < self.capacity
        if has_room:
            self.accepted += 1
            if ready:
                self.ready[Place(priority, ticket)] = nbytes
            else:
                self.unready[Place(priority, ticket)] = nbytes
        self.unlock_changed()
        return has_room

    def promote(self, int64_t ticket, int64_t priority=0):
        """Make a ticket ready, unless it has been removed."""
        cdef Place place = Place(priority, ticket)
        self.guard.lock()
        if self.unready.count(place):
            self.ready[place] = self.unready[place]
            self.unready.erase(place)
        self.unlock_changed()

    def remove(self, int64_t ticket, int64_t priority=0):
        """Withdraw a ticket. False if it is no longer here."""
        cdef Place place = Place(priority, ticket)
        self.guard.lock()
        cdef bint found = self.ready.erase(place) + self.unready.erase(place)
        self.accepted -= found
        self.unlock_changed()
        return found

    def take(self, size_t count, size_t nbytes):
        """The first ready tickets: at most `count`, which together stage at most `nbytes`."""
        cdef vector[int64_t] taken
        taken.reserve(count)
        self.guard.lock()
        while not self.held and taken.size() < count and not self.ready.empty():
            if dereference(self.ready.begin()).second > nbytes:
                break
            nbytes -= dereference(self.ready.begin()).second
            taken.push_back(dereference(self.ready.begin()).first.second)
            self.ready.erase(self.ready.begin())
        self.unlock_changed()
        return taken

    def hold(self, bint held):
        """While held, the queue accepts tickets and gives none out."""
        self.guard.lock()
        self.held = held
        self.unlock_changed()

    def interrupt(self):
        """Make `StepLoop.run` return after its current turn, or at once if it is idle."""
        self.guard.lock()
        self.interrupted.store(1)
        self.unlock_changed()

    cdef void wait(self) noexcept nogil:
        """Sleep until there is a ticket to take, or an interruption."""
        self.guard.lock()
        while not self.available.load() and not self.interrupted.load():
            self.guard.wait(-1)
        self.guard.unlock()

    cdef void unlock_changed(self) noexcept nogil:
        self.available.store(not self.held and not self.ready.empty())
        self.guard.unlock()
        self.guard.notify()
