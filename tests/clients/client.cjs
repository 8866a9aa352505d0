const { OpenAI, toFile } = require("openai");

const [model, embedder] = process.argv.slice(2);
const client = new OpenAI();
const question = "What is the capital of France?";
const messages = [{ role: "user", content: question }];
const parameters = {
  type: "object",
  properties: { port: { enum: ["Oslo"] } },
  required: ["port"],
  additionalProperties: false,
};

async function main() {
  const options = { model, temperature: 0 };
  const chat = await client.chat.completions.stream({ ...options, messages, max_tokens: 16 }).finalContent();
  const tools = [{ type: "function", function: { name: "tide", parameters, strict: true } }];
  const tool_choice = { type: "function", function: { name: "tide" } };
  const called = await client.chat.completions.stream({ ...options, messages, tools, tool_choice }).finalMessage();
  const response = await client.responses.stream({ ...options, input: question, max_output_tokens: 16 }).finalResponse();
  const embeddings = await client.embeddings.create({ model: embedder, input: "Rope" });
  const file = await client.files.create({ file: await toFile(Buffer.from("kept"), "f.jsonl"), purpose: "batch" });
  return {
    chat,
    call: called.tool_calls[0].function.parsed_arguments,
    response: response.output[0].content[0].text,
    dimensions: embeddings.data[0].embedding.length,
    file: await (await client.files.content(file.id)).text(),
  };
}

main().then((found) => console.log(JSON.stringify(found)));
