#pragma once

#include "core/error.h"

namespace moraine {

// The device will not pin a host tier that it would have to read in place. The message is the driver's reason.
class PinRefused : public Error {
 public:
  explicit PinRefused(const std::string& reason) : Error(Fault::kDoesNotFit, reason) {}
};

}  // namespace moraine
