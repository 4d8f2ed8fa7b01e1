//! What only a card's name tells about it.

/// The Quadros and other cards, beside the GTX 16 series, that are built on the TU116 or the TU117.
const SMALL_TURINGS: [&str; 10] = ["MX450", "MX550", "T400", "T500", "T550", "T600", "T1000", "T1200", "T2000", "30HX"];

/// Whether this is one of NVIDIA's Turing cards that have no tensor cores. They report the compute capability of those
/// that do, and run matrix instructions rightly, but slower than plain arithmetic.
pub fn lacks_tensor_cores(name: &str) -> bool {
    name.contains("GTX 16") || name.split_whitespace().any(|word| SMALL_TURINGS.contains(&word))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_small_turings_lack_tensor_cores() {
        for name in ["NVIDIA GeForce GTX 1660 SUPER", "GeForce GTX 1650 Ti", "NVIDIA T400 4GB", "Quadro T2000"] {
            assert!(lacks_tensor_cores(name), "{name}");
        }
        for name in ["NVIDIA GeForce RTX 2060", "Tesla T4", "NVIDIA RTX A2000", "NVIDIA Jetson T5000"] {
            assert!(!lacks_tensor_cores(name), "{name}");
        }
    }
}
