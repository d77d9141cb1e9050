#pragma once

#include "app/api/vocabulary.h"
#include "app/chat/request.h"

// The bodies of Ollama's routes, checked and put in neutral terms. With no message, a request only asks that the model
// be loaded.
namespace moraine::api {

chat::Request read_ollama_chat(const Json& body, const Vocabulary& vocabulary);

struct GenerateRequest {
  chat::Request chat;            // the system's text, if any, and the prompt as the user's
  bool raw = false;              // the prompt is continued as it is
  std::vector<TokenId> context;  // of the turns before
};

GenerateRequest read_ollama_generate(const Json& body, const Vocabulary& vocabulary);

}  // namespace moraine::api
