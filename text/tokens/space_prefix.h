#pragma once

namespace moraine {

class Metadata;

// Which runs of text get a dummy space before them.
struct SpacePrefix {
  bool at_start = true;
  bool after_special = true;     // unless the run starts with a space, as in transformers
  bool doubles_at_start = true;  // even if the text starts with a space: SentencePiece does so, and Metaspace does not
};

// From add_space_prefix and metaspace.prepend_scheme. `by_default` stands in for the first if it is absent.
SpacePrefix read_space_prefix(const Metadata& metadata, bool by_default);

}  // namespace moraine
