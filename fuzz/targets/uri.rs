#![no_main]

use weir::wire::json;
use weir::wire::namespace::Namespace;

// The text is taken as a URI, and as the inside of a JSON string that spells one.
libfuzzer_sys::fuzz_target!(|text: &str| {
    let namespace = Namespace::new("up");
    let start = &text.as_bytes()[..text.len().min(Namespace::LOOKAHEAD)];
    assert_eq!(
        namespace.insertion(start),
        namespace.insertion(text.as_bytes())
    );
    if let Some((upstream, original)) = Namespace::split(text) {
        assert!(!upstream.contains('/') && original.len() < text.len());
    }

    for quoted in [json::quote(text), format!("\"{text}\"")] {
        let mapped = namespace.apply(&quoted);
        let Ok(uri) = serde_json::from_str::<String>(&quoted) else {
            continue;
        };
        let mapped: String = serde_json::from_str(&mapped).expect("a string stays one");
        match uri.to_ascii_lowercase().split_once("://") {
            Some(("http" | "https", _)) => {
                assert_eq!(mapped, uri);
                assert_eq!(Namespace::split(&mapped), None);
            }
            _ => assert_eq!(Namespace::split(&mapped), Some(("up", uri))),
        }
    }
});
