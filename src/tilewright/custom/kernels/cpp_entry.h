// Follows a C++ kernel, whose entry may be in a namespace or be a template's instance, and gives it a C name.
//
// TW_CPP_ENTRY is the kernel, TW_CPP_PARAMETERS declares its arguments, and TW_CPP_ARGUMENTS lists them.

namespace {
// Converts to whatever pointer the entry declares, as void * does in C.
struct tw_pointer {
    void *tw_address;
    template <class tw_element> operator tw_element *() const { return (tw_element *)tw_address; }
};
}

#define _Bool bool
static void tw_entry(TW_CPP_PARAMETERS) { TW_CPP_ENTRY(TW_CPP_ARGUMENTS); }
