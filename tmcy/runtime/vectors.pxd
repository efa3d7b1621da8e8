from libcpp.vector cimport vector


cdef extern from * nogil:
    """
    namespace tmcy {
    template <class T> T* appended(std::vector<T>& items) { return &items.emplace_back(); }
    }
    """

    # A new last item, to be filled in place. `push_back` would build a record on the stack and copy it with wide
    # loads, which stall behind the narrow stores.
    T* appended "tmcy::appended" [T](vector[T]& items) except +
