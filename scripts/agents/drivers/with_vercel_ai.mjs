// Asks the first argument through Vercel's AI SDK, with a tool that reads the file in the second.

import { readFile } from "node:fs/promises";
import { openai } from "@ai-sdk/openai";
import { generateText, stepCountIs, tool } from "ai";
import { z } from "zod";

const [prompt, file] = process.argv.slice(2);
const weather = tool({
  description: "The forecast for a city.",
  inputSchema: z.object({ city: z.string(), options: z.record(z.string(), z.boolean()).optional() }),
  execute: () => readFile(file, "utf8"),
});
const { text } = await generateText({ model: openai("local"), prompt, tools: { weather }, stopWhen: stepCountIs(3) });
console.log(text);
