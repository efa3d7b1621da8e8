# Locks, atomics and clocks from the C++ standard library.
#
# One rule keeps the locks free of deadlock with the GIL: code that holds one never runs Python.

from libc.stdint cimport int64_t


cdef extern from * nogil:
    """
    #include <atomic>
    #include <chrono>
    #include <condition_variable>
    #include <mutex>

    namespace tmcy {

    struct Monitor {
        std::mutex mutex;
        std::condition_variable changed;

        void lock() { mutex.lock(); }
        void unlock() { mutex.unlock(); }
        void notify() { changed.notify_all(); }

        void wait(double seconds) {
            std::unique_lock<std::mutex> held(mutex, std::adopt_lock);
            if (seconds < 0) changed.wait(held);
            else changed.wait_for(held, std::chrono::duration<double>(seconds));
            held.release();
        }
    };

    struct Atomic {
        std::atomic<int64_t> value{0};

        int64_t load() const { return value.load(std::memory_order_acquire); }
        void store(int64_t next) { value.store(next, std::memory_order_release); }
        void increment() { ++value; }
        int64_t take() { return value.exchange(0); }
        bool set_once(int64_t next) { int64_t zero = 0; return value.compare_exchange_strong(zero, next); }
    };

    template <class Clock, class Unit> int64_t now() {
        return std::chrono::duration_cast<Unit>(Clock::now().time_since_epoch()).count();
    }
    inline int64_t unix_microseconds() { return now<std::chrono::system_clock, std::chrono::microseconds>(); }
    inline int64_t steady_nanoseconds() { return now<std::chrono::steady_clock, std::chrono::nanoseconds>(); }

    }
    """

    # A mutex with a condition. `wait` needs the lock, may return early, and has no limit if negative.
    cppclass Monitor "tmcy::Monitor":
        void lock()
        void unlock()
        void notify()
        void wait(double seconds)

    # An integer that starts at 0. `take` resets it; `set_once` writes only over 0.
    cppclass Atomic "tmcy::Atomic":
        int64_t load()
        void store(int64_t value)
        void increment()
        int64_t take()
        bint set_once(int64_t value)

    int64_t unix_microseconds "tmcy::unix_microseconds" ()
    int64_t steady_nanoseconds "tmcy::steady_nanoseconds" ()
