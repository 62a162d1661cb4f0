// Carries a fault from a kernel to stderr, without making the GPU wait for the host.
//
// A kernel's printf goes to stdout, and a host function would hold its stream up. So the kernel
// writes into host memory that the GPU has mapped, and a host thread looks there now and then.
#pragma once

#include "ffi/common/id_check.h"

namespace embag::cuda {

struct Mailbox {
  Fault fault;
  bool for_gradient;
  volatile int32_t is_full;  // A kernel sets it last, and the host clears it.
};

// The current GPU's mailbox, at its address on that GPU. It is null if the mapping failed.
Mailbox* CurrentMailbox();

}  // namespace embag::cuda
