//! What the options and the commands of llama.cpp and Ollama mean here. `docs/switching.md` lists them for users.
//!
//! An option that would only change speed, memory or logging is ignored with a note. One that would change the answers
//! is refused, unless lowbeam has the same.

use Meaning::*;
use Takes::*;

/// One way to read an option. The first that fits the command and the value counts.
pub struct Spelling {
    /// The option's names, with spaces between them.
    pub names: &'static str,
    pub takes: Takes,
    pub meaning: Meaning,
}

/// What follows an option's name.
#[derive(Clone, Copy)]
pub enum Takes {
    Nothing,
    Value,
    /// The spelling fits only these values, which have spaces between them. Only such a spelling may have the name of
    /// one of lowbeam's own options.
    OneOf(&'static str),
    /// `on`, `off` or the like may follow.
    Switch,
}

#[derive(Clone, Copy)]
pub enum Meaning {
    /// The value is the model.
    Model,
    /// The value is a file of the model's repository.
    HubFile,
    /// The value is the prompt.
    Prompt,
    /// The value is a file that holds the prompt.
    PromptFile,
    /// It is this option of lowbeam's, with the same value.
    Is(&'static str),
    /// It is this option, with this value.
    Sets(&'static str, &'static str),
    /// It asks for the default of this option.
    Unsets(&'static str),
    /// It is left out, for this reason.
    Ignored(&'static str),
    /// It is an error, with this remedy.
    Refused(&'static str),
}

const fn spelling(names: &'static str, takes: Takes, meaning: Meaning) -> Spelling {
    Spelling { names, takes, meaning }
}

const GPU_LAYERS: &str = "-ngl --gpu-layers --n-gpu-layers";
const MAX_TOKENS: &str = "-n --max-tokens --predict --n-predict --num-predict";
const CONTEXT: &str = "-c --ctx-size --num-ctx";
const CACHE_TYPE: &str = "-ctk -ctv --cache-type-k --cache-type-v";
const PARALLEL: &str = "-np --parallel";

const ALWAYS_ON: Meaning = Ignored("lowbeam always works so");
const NO_SUCH_SETTING: Meaning = Ignored("lowbeam has no such setting");
const CHAT_MODE: Meaning = Ignored("`run` answers a prompt once, and chats if there is none");
const NO_SUCH_SAMPLER: Meaning = Refused(
    "leave it out: lowbeam samples with the penalties, --temperature, --top-k, --top-p and --min-p, in that order",
);

/// These come first for `serve`, where they differ from the other commands.
pub const OF_SERVE: &[Spelling] = &[
    spelling(
        "--lora",
        Value,
        Refused("give --skill NAME=PATH; a request then gets the adapter if it has NAME as its model"),
    ),
    spelling("-rea --reasoning", OneOf("auto"), ALWAYS_ON),
    spelling(
        "-rea --reasoning --reasoning-effort --reasoning-budget --chat-template-kwargs",
        Value,
        Refused("each request sets that, with reasoning_effort or chat_template_kwargs"),
    ),
];

pub const OPTIONS: &[Spelling] = &[
    // The model and the prompt.
    spelling("-m --model -hf -hfr --hf-repo -mu --model-url", Value, Model),
    spelling("-hff --hf-file", Value, HubFile),
    spelling("-hft --hf-token", Value, Refused("set HF_TOKEN")),
    spelling("--offline", Nothing, Refused("set HF_HUB_OFFLINE=1; a downloaded model needs no network anyway")),
    spelling("--lora", Value, Is("--skill")),
    spelling("--lora-scaled", Value, Refused("give --skill PATH, which applies an adapter at its own scale")),
    spelling("-md --model-draft -hfd -hfrd --hf-repo-draft --spec-draft-model", Value, Is("--draft")),
    spelling("-p --prompt", Value, Prompt),
    spelling("-f --file", Value, Is("--text")),
    spelling("-f --file", Value, PromptFile),
    spelling("-sys --system-prompt", Value, Is("--system")),
    spelling("-sysf --system-prompt-file", Value, Refused(r#"give --system "$(cat FILE)""#)),
    spelling("-no-cnv --no-conversation", Nothing, Is("--raw")),
    spelling("-cnv --conversation -i --interactive -if --interactive-first -st --single-turn", Nothing, CHAT_MODE),
    spelling("-e --escape", Nothing, Ignored("a backslash in a prompt stays as it is")),
    spelling("--chat-template-file", Value, Is("--chat-template")),
    spelling("--chunks", Value, Is("--windows")),
    // Devices and memory.
    spelling(GPU_LAYERS, OneOf("0"), Sets("--device", "cpu")),
    spelling(
        GPU_LAYERS,
        Value,
        Ignored("the GPU gets all the layers that fit; for fewer, give --max-memory, or --device cuda,cpu --layers N"),
    ),
    spelling("-dev --device", OneOf("none"), Sets("--device", "cpu")),
    spelling("-dev", Value, Is("--device")),
    spelling("-mg --main-gpu", Value, Refused("give --device cuda:N or --device wgpu:N")),
    spelling(
        "-ts --tensor-split -sm --split-mode",
        Value,
        Ignored("--device cuda:0,cuda:1 and --layers choose a split"),
    ),
    spelling("-cmoe --cpu-moe", Nothing, Is("--experts-on-cpu")),
    spelling(
        "-ncmoe --n-cpu-moe -ot --override-tensor",
        Value,
        Ignored("the experts that fit no GPU stay on the CPU, and with --experts-on-cpu all do"),
    ),
    spelling("--list-devices", Nothing, Refused("use `lowbeam devices`")),
    spelling("-t --threads", OneOf("-1"), Unsets("--threads")),
    spelling(CONTEXT, OneOf("0"), Unsets("--context")),
    spelling(CONTEXT, Value, Is("--context")),
    spelling("-ub --ubatch-size", Value, Is("--chunk")),
    spelling("-b --batch-size", Value, Ignored("--chunk is the prefill batch size")),
    spelling(CACHE_TYPE, OneOf("q8_0"), Sets("--cache-bits", "8")),
    spelling(CACHE_TYPE, OneOf("f16 bf16"), Sets("--cache-bits", "16")),
    spelling(CACHE_TYPE, Value, Refused("give --cache-bits 8 or 16")),
    // Sampling.
    spelling(MAX_TOKENS, OneOf("-1 -2"), Unsets("--max-tokens")),
    spelling(MAX_TOKENS, Value, Is("--max-tokens")),
    spelling("--temp", Value, Is("--temperature")),
    spelling("--repeat-penalty", Value, Is("--repetition-penalty")),
    spelling("-s --seed", OneOf("-1"), Unsets("--seed")),
    spelling("-s", Value, Is("--seed")),
    spelling("--top-k", OneOf("-1"), Sets("--top-k", "0")),
    spelling("-r --reverse-prompt", Value, Is("--stop")),
    spelling("--grammar-file", Value, Is("--grammar")),
    spelling("-jf --json-schema-file", Value, Is("--json-schema")),
    spelling("-j --format", Value, Refused("put a schema in a file, and give --json-schema FILE")),
    spelling("--repeat-last-n", Value, Refused("leave it out: lowbeam's penalties have no window")),
    spelling(
        "--samplers --sampler-seq --sampling-seq --mirostat --mirostat-lr --mirostat-ent --typical --typical-p \
         --dry-multiplier --dry-base --dry-allowed-length --dry-penalty-last-n --xtc-probability --xtc-threshold \
         --dynatemp-range --top-nsigma --top-n-sigma --ignore-eos -l --logit-bias",
        Value,
        NO_SUCH_SAMPLER,
    ),
    spelling("-rea --reasoning", OneOf("auto"), Unsets("--think")),
    spelling("-rea --reasoning --reasoning-effort", Value, Is("--think")),
    spelling("--reasoning-budget", OneOf("0"), Sets("--think", "off")),
    spelling("--reasoning-budget", OneOf("-1"), Unsets("--think")),
    spelling("--reasoning-budget --chat-template-kwargs", Value, Refused("give --think on, off, low, medium or high")),
    spelling(
        "--rope-scaling --rope-scale --rope-freq-base --rope-freq-scale --yarn-orig-ctx --override-kv",
        Value,
        Refused("lowbeam takes that from the model's own configuration"),
    ),
    // Images.
    spelling("-mm", Value, Is("--mmproj")),
    spelling("-mmu --mmproj-url", Value, Refused("`lowbeam pull` fetches a model's tower; or give --mmproj a file")),
    // The server.
    spelling(PARALLEL, OneOf("-1"), Unsets("--sequences")),
    spelling(PARALLEL, Value, Is("--sequences")),
    spelling("-a --alias", Value, Is("--name")),
    spelling("-to --timeout", Value, Is("--client-timeout")),
    spelling("--cors-origins", Value, Is("--allow-origin")),
    spelling("--sleep-idle-seconds --keepalive", Value, Refused("give `serve` a time such as --keep-alive 300s")),
    spelling("--models-dir --models-preset", Value, Refused("name the models after `serve`, or in --config FILE")),
    spelling(
        "--ssl-key-file --ssl-cert-file",
        Value,
        Refused("lowbeam speaks plain HTTP; put a proxy in front for TLS"),
    ),
    spelling(
        "--embedding --embeddings --rerank --reranking --pooling",
        Nothing,
        Refused("a model's own files say whether it embeds or reranks, and how it pools; leave this out"),
    ),
    // What has no effect on the answers.
    spelling("--verbose", Nothing, Is("--stats")),
    spelling("-fa --flash-attn -fit --fit", Switch, ALWAYS_ON),
    spelling(
        "--jinja -cb --cont-batching -kvu --kv-unified --metrics --no-context-shift --no-display-prompt --nowordwrap",
        Nothing,
        ALWAYS_ON,
    ),
    spelling("--mmproj-auto --mmproj-offload --no-mmproj-offload", Nothing, NO_SUCH_SETTING),
    spelling("-co --color", Switch, NO_SUCH_SETTING),
    spelling(
        "--mlock --mmap --no-mmap --no-warmup -nkvo --no-kv-offload --swa-full --context-shift --no-webui --slots \
         --no-slots -v --verbose --log-disable --no-perf --simple-io -mli --multiline-input",
        Nothing,
        NO_SUCH_SETTING,
    ),
    spelling(
        "-tb --threads-batch --threads-http --prio --poll --numa -lm --load-mode --cache-reuse -cram --cache-ram \
         --keep -dt --defrag-thold -ngld --gpu-layers-draft --draft-max --draft-min --reasoning-format --log-file \
         -lv --verbosity --models-max",
        Value,
        NO_SUCH_SETTING,
    ),
];

/// Other programs' commands, and what to use in their place. `ls` and `show` are aliases, and so are not here.
pub const COMMANDS: &[(&str, &str)] = &[
    ("chat cli", "`lowbeam run MODEL` chats"),
    ("server start", "`lowbeam serve` starts the server"),
    ("stop", "a server unloads idle models by itself, and `lowbeam ps` shows them"),
    ("create cp", "the file of `lowbeam serve --config FILE` gives a model other names and settings"),
    ("quantize", "`lowbeam convert MODEL -o FILE` quantises a model"),
    ("perplexity", "`lowbeam eval MODEL --text FILE` measures perplexity"),
    ("download", "`lowbeam pull NAME` downloads a model"),
    ("remove delete", "`lowbeam rm NAME` removes a download"),
];
