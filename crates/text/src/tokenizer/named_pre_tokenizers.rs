//! The pre-tokenizers that a GGUF file names in `tokenizer.ggml.pre`.
//!
//! The names, the order of the splits and the flags are llama.cpp's. Where llama.cpp approximates a pattern for want of
//! Unicode classes, the one here is that of the model's `tokenizer.json`.

use super::pre_tokenizer::GPT2_PATTERN;

// The parts that most patterns are made of. They are macros so that `concat!` can join them.

/// The ending of an English contraction.
macro_rules! contraction {
    () => {
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
    };
}

/// A run of letters, with the space or the sign before it.
macro_rules! word {
    () => {
        r"[^\r\n\p{L}\p{N}]?\p{L}+"
    };
}

/// A word that ends before a capital which follows a small letter, and then `$ending`.
macro_rules! cased_word {
    ($($ending:expr),*) => {
        concat!(
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
            $($ending,)*
            r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
            $($ending,)*
        )
    };
}

/// A run of other characters, with the space before it.
macro_rules! signs {
    () => {
        r" ?[^\s\p{L}\p{N}]+"
    };
}

/// A run of white space: up to its last line break, or else without the space that goes with the next word.
macro_rules! spaces {
    () => {
        r"\s*[\r\n]+|\s+(?!\S)|\s+"
    };
}

/// Three digits, or fewer at the start of a number, so that it falls into thousands.
macro_rules! thousands {
    () => {
        r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"
    };
}

/// Joins alternatives, of which the first that matches counts.
macro_rules! any_of {
    ($first:expr $(, $other:expr)* $(,)?) => {
        concat!($first $(, "|", $other)*)
    };
}

const DIGIT: &str = r"\p{N}";
const NUMBER: &str = r"\p{N}+";
const UP_TO_THREE_DIGITS: &str = r"\p{N}{1,3}";
const THREE_ASCII_DIGITS: &str = "[0-9][0-9][0-9]";
const HAN_AND_KANA: &str = r"[\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+";

const LLAMA3: &str = any_of!(contraction!(), word!(), r"\p{N}{1,3}", concat!(signs!(), r"[\r\n]*"), spaces!());
const QWEN2: &str = any_of!(contraction!(), word!(), r"\p{N}", concat!(signs!(), r"[\r\n]*"), spaces!());
const QWEN35: &str =
    any_of!(contraction!(), r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", spaces!());
const MINICPM5: &str = any_of!(contraction!(), word!(), r"\p{N}+", concat!(signs!(), r"[\r\n]*"), spaces!());
const SEED_CODER: &str = any_of!(contraction!(), word!(), r"\p{N}", signs!(), spaces!());
const UFAKZEKA: &str = any_of!(word!(), r"\p{N}", concat!(signs!(), r"[\r\n]*"), spaces!());
const K2_HORIZON: &str = any_of!(
    contraction!(),
    r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}\x{200C}\x{200D}]+",
    r"\p{N}{1,3}",
    concat!(signs!(), r"[\r\n]*"),
    spaces!()
);
const JAIS2: &str = any_of!(
    contraction!(),
    word!(),
    r"\p{N}{1,3}",
    concat!(signs!(), r"[\r\n]*"),
    r"\s*[\r\n]+",
    r"(?:\s{512}|\s{256}|\s{128}|\s{64}|\s{32}|\s{16}|\s{8}|\s{4}|\s{1,2})(?!\S)",
    r"\s"
);
const EXAONE_MOE: &str = any_of!(
    contraction!(),
    r"[^\r\n\p{L}\p{N}]?\p{L}\p{M}*(?: ?\p{L}\p{M}*)*",
    r"\p{N}",
    concat!(signs!(), r"[\r\n/]?"),
    spaces!()
);

const TEKKEN: &str = any_of!(cased_word!(), r"\p{N}", concat!(signs!(), r"[\r\n/]*"), spaces!());
const TEKKEN_THOUSANDS: &str =
    any_of!(cased_word!(), thousands!(), r"\p{N}{1,2}", concat!(signs!(), r"[\r\n/]*"), spaces!());
const GPT4O: &str = any_of!(cased_word!(contraction!(), "?"), r"\p{N}{1,3}", concat!(signs!(), r"[\r\n/]*"), spaces!());
const FLINT: &str = any_of!(cased_word!(contraction!(), "?"), r" ?[\p{P}\p{S}]+[\r\n]*", spaces!());
const YOUTU: [&str; 2] = [
    any_of!(
        r"[\x{AC00}-\x{D7A3}\x{3131}-\x{318E}]+",
        r"[！…“”‘’—：；，\x{3001}-\x{303F}\x{FE30}-\x{FE4F}]+",
        r"[\x{3105}-\x{312F}]+",
        r"[\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+"
    ),
    any_of!(cased_word!(contraction!(), "?"), r"\p{N}", concat!(signs!(), r"[\r\n/]*"), spaces!()),
];

/// DeepSeek V3's words. An ASCII sign joins only ASCII letters.
macro_rules! deepseek_word {
    () => {
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
    };
}
const DEEPSEEK_V3: &str = any_of!(deepseek_word!(), r" ?[\p{P}\p{S}]+[\r\n]*", spaces!());
const SPARK: &str = any_of!(deepseek_word!(), r" ?[\p{P}\p{S}]+", r"[\r\n]", r"\s+(?!\S)", r"\s+");
/// This range is meant for Chinese and Korean, but takes in every script from U+0800 on that comes before them.
const DEEPSEEK_ASIAN: &str = r"[\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}]+";
const DEEPSEEK_SIGNS: &str = r"\s?[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3000}-\x{3002}]+";
/// The letters that have a case, as DeepSeek LLM's tokenizer lists them.
const DEEPSEEK_CASED_LETTERS: &str = concat!(
    r"\s?[",
    r"A-Za-z\x{B5}\x{C0}-\x{D6}\x{D8}-\x{F6}\x{F8}-\x{1BA}\x{1BC}-\x{1BF}\x{1C4}-\x{293}\x{295}-\x{2AF}",
    r"\x{370}-\x{373}\x{376}\x{377}\x{37B}-\x{37D}\x{37F}\x{386}\x{388}-\x{38A}\x{38C}\x{38E}-\x{3A1}\x{3A3}-\x{3F5}",
    r"\x{3F7}-\x{481}\x{48A}-\x{52F}\x{531}-\x{556}\x{10A0}-\x{10C5}\x{13A0}-\x{13F5}\x{13F8}-\x{13FD}",
    r"\x{1C90}-\x{1CBA}\x{1CBD}-\x{1CBF}\x{1D00}-\x{1D2B}\x{1D6B}-\x{1D77}\x{1D79}-\x{1D9A}\x{1E00}-\x{1F15}",
    r"\x{1F18}-\x{1F1D}\x{1F20}-\x{1F45}\x{1F48}-\x{1F4D}\x{1F50}-\x{1F57}\x{1F59}\x{1F5B}\x{1F5D}\x{1F5F}-\x{1F7D}",
    r"\x{1F80}-\x{1FB4}\x{1FB6}-\x{1FBC}\x{1FBE}\x{1FC2}-\x{1FC4}\x{1FC6}-\x{1FCC}\x{1FD0}-\x{1FD3}\x{1FD6}-\x{1FDB}",
    r"\x{1FE0}-\x{1FEC}\x{1FF2}-\x{1FF4}\x{1FF6}-\x{1FFC}\x{2102}\x{2107}\x{210A}-\x{2113}\x{2115}\x{2119}-\x{211D}",
    r"\x{2124}\x{2126}\x{2128}\x{212A}-\x{212D}\x{212F}-\x{2134}\x{2139}\x{213C}-\x{213F}\x{2145}-\x{2149}\x{214E}",
    r"\x{2183}\x{2184}\x{2C00}-\x{2C7B}\x{2C7E}-\x{2CE4}\x{2CEB}-\x{2CEE}\x{2CF2}\x{2CF3}\x{A640}-\x{A66D}",
    r"\x{A680}-\x{A69B}\x{A722}-\x{A76F}\x{A771}-\x{A787}\x{A78B}-\x{A78E}\x{AB70}-\x{ABBF}\x{FB00}-\x{FB06}",
    r"\x{FB13}-\x{FB17}\x{FF21}-\x{FF3A}\x{FF41}-\x{FF5A}\x{10400}-\x{1044F}\x{104B0}-\x{104D3}\x{104D8}-\x{104FB}",
    r"\x{10C80}-\x{10CB2}\x{10CC0}-\x{10CF2}\x{118A0}-\x{118DF}\x{1E900}-\x{1E943}",
    "]+"
);

const BLOOM: &str = r" ?[^(\s|.,!?…。，、।۔،)]+";
const ZONOS3: &str = r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)";
const CHAMELEON: &[&str] =
    &["<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", r"[\t\n]|    |  ", DIGIT, r"[\p{P}!-/:-@\[-`{-~]", GPT2_PATTERN];

/// What a value of `tokenizer.ggml.pre` stands for. All are for byte-level BPE.
#[derive(Default)]
pub(super) struct NamedPreTokenizer {
    /// The text is split by each of these in turn.
    pub patterns: &'static [&'static str],
    /// Whether the text is first normalised to NFC.
    pub nfc: bool,
    /// See [`Bpe::ignore_merges`](super::bpe::Bpe::ignore_merges).
    pub ignore_merges: bool,
    /// Whether a raw prompt starts with BOS, if the file does not say.
    pub add_bos: bool,
}

impl NamedPreTokenizer {
    pub fn find(name: &str) -> Option<Self> {
        let split = |patterns| Self { patterns, ..Self::default() };
        Some(match name {
            "default" => split(&[r"[\p{P}$+<=>^~|]+", GPT2_PATTERN, NUMBER, THREE_ASCII_DIGITS]),
            "falcon" => split(&[r"[\p{P}$+<=>^~|`]+", GPT2_PATTERN, THREE_ASCII_DIGITS]),
            "gpt-2" | "phi-2" | "gigachat" | "a.x-4.0" | "mellum" | "exaone4" | "jais" | "trillion"
            | "granite-docling" => split(&[GPT2_PATTERN]),
            "mpt" | "olmo" => split(&[GPT2_PATTERN]).with_nfc(),
            "smollm" | "starcoder" | "refact" | "command-r" | "codeshell" | "exaone" | "minerva-7b" | "mellum2" => {
                split(&[DIGIT, GPT2_PATTERN])
            }
            "chameleon" => split(CHAMELEON).with_bos(),
            "bloom" | "poro-chat" | "gpt3-finnish" => split(&[BLOOM]),
            "viking" => split(&[BLOOM, DIGIT]),

            "llama-bpe" | "llama3" | "llama-v3" | "falcon3" | "falcon-h1" | "midm-2.0" | "lfm2" | "jina-v5-nano" => {
                split(&[LLAMA3]).ignoring_merges().with_bos()
            }
            "glm4" | "glm5" => split(&[LLAMA3]).ignoring_merges(),
            "dbrx" | "smaug-bpe" | "chatglm-bpe" => split(&[LLAMA3]),
            "minicpm5" => split(&[UP_TO_THREE_DIGITS, MINICPM5]).ignoring_merges(),
            "jais-2" => split(&[JAIS2]),
            "k2-horizon" => split(&[K2_HORIZON]),

            "qwen2" | "deepseek-r1-qwen" | "f2llmv2" => split(&[QWEN2]).with_nfc(),
            "stablelm2" | "megrez" | "kormo" | "domyn-edge" | "hunyuan" | "solar-open" | "grok-2" | "bailingmoe"
            | "bailingmoe2" | "llada-moe" => split(&[QWEN2]),
            "qwen35" => split(&[QWEN35]).with_nfc(),
            "laguna" => split(&[r"\n+", QWEN2]),
            "seed-coder" => split(&[SEED_CODER]),
            "ufakzeka" => split(&[UFAKZEKA]),
            "exaone-moe" => split(&[EXAONE_MOE]),

            "tekken" | "pixtral" => split(&[TEKKEN]).ignoring_merges().with_bos(),
            "tekken-num3" => split(&[TEKKEN_THOUSANDS]).ignoring_merges().with_bos(),
            "gpt-4o" | "llama4" | "kanana2" | "talkie" | "minimax-m2" => split(&[GPT4O]),
            "inkling2" => split(&[GPT4O]).ignoring_merges(),
            "youtu" => split(&YOUTU).ignoring_merges(),
            "flint" => split(&[UP_TO_THREE_DIGITS, HAN_AND_KANA, FLINT]),

            "deepseek-llm" => {
                split(&[r"[\r\n]", DEEPSEEK_CASED_LETTERS, DEEPSEEK_SIGNS, r"\s+$", DEEPSEEK_ASIAN, NUMBER])
            }
            "deepseek-coder" => split(&[r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", DEEPSEEK_ASIAN, DIGIT]),
            "deepseek-v3" | "hunyuan-dense" | "hy_v4" | "joyai-llm" => {
                split(&[UP_TO_THREE_DIGITS, HAN_AND_KANA, DEEPSEEK_V3])
            }
            "spark2_5" => split(&[UP_TO_THREE_DIGITS, HAN_AND_KANA, SPARK, DIGIT]),

            // These two let a token span several words.
            "superbpe" => split(&[NUMBER, r"(?=(?:\d{3})+(?!\d))"]),
            "zonos3" => split(&[ZONOS3]),
            _ => return None,
        })
    }

    fn with_nfc(self) -> Self {
        Self { nfc: true, ..self }
    }

    fn ignoring_merges(self) -> Self {
        Self { ignore_merges: true, ..self }
    }

    fn with_bos(self) -> Self {
        Self { add_bos: true, ..self }
    }
}
