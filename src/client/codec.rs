//! How a [`Cache`](super::Cache) stores its values: text as it is, and everything else as JSON,
//! in which an integer is plain text too.
//!
//! The type decides, never the value. Otherwise the string `"1"` and the number `1` would be stored
//! alike in a type that can hold both.

use std::cell::Cell;

use bytes::Bytes;
use serde::{
    Deserializer, Serialize,
    de::{self, DeserializeOwned, Error as _, Visitor},
    forward_to_deserialize_any,
};
use serde_json::Value;

pub struct Codec<T> {
    pub encode: fn(&T) -> serde_json::Result<Bytes>,
    /// Gives no cause, because serde's would quote the value into a log.
    pub decode: fn(&Bytes) -> Option<T>,
}

impl<T> Clone for Codec<T> {
    fn clone(&self) -> Self {
        Self { ..*self }
    }
}

impl Codec<Bytes> {
    pub const RAW: Self = Self {
        encode: |bytes| Ok(bytes.clone()),
        decode: |bytes| Some(bytes.clone()),
    };
}

impl<T: Serialize + DeserializeOwned> Codec<T> {
    const TEXT: Self = Self {
        encode: |value| text_of(value).map(Bytes::from),
        decode: |bytes| T::deserialize(Value::from(str::from_utf8(bytes).ok()?)).ok(),
    };

    const JSON: Self = Self {
        encode: |value| serde_json::to_vec(value).map(Bytes::from),
        decode: |bytes| serde_json::from_slice(bytes).ok(),
    };

    pub fn for_type() -> Self {
        let wants_text = Cell::new(false);
        let _ = T::deserialize(Probe(&wants_text));
        if wants_text.get() {
            Self::TEXT
        } else {
            Self::JSON
        }
    }
}

fn text_of(value: &impl Serialize) -> serde_json::Result<String> {
    serde_json::from_value(serde_json::to_value(value)?)
}

/// Holds no data, and notes whether a type asks it for text.
struct Probe<'a>(&'a Cell<bool>);

impl<'de> Deserializer<'de> for Probe<'_> {
    type Error = de::value::Error;

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Self::Error> {
        Err(Self::Error::custom("a probe holds no data"))
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Self::Error> {
        self.0.set(true);
        self.deserialize_any(visitor)
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Self::Error> {
        self.deserialize_str(visitor)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _name: &'static str,
        visitor: V,
    ) -> Result<V::Value, Self::Error> {
        visitor.visit_newtype_struct(self)
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char bytes byte_buf option unit
        unit_struct seq tuple tuple_struct map struct enum identifier ignored_any
    }
}

#[cfg(test)]
mod tests {
    use std::{fmt::Debug, net::IpAddr};

    use serde::Deserialize;

    use super::*;

    #[track_caller]
    fn assert_stored<T: Serialize + DeserializeOwned + PartialEq + Debug>(value: T, stored: &str) {
        let codec = Codec::<T>::for_type();
        let bytes = (codec.encode)(&value).unwrap();

        assert_eq!(bytes, stored);
        assert_eq!((codec.decode)(&bytes), Some(value));
    }

    #[test]
    fn strings_and_integers_are_plain_text() {
        #[derive(Serialize, Deserialize, PartialEq, Debug)]
        struct Name(String);

        for text in ["", "12", "null", "\"quoted\"\n", "naïve"] {
            assert_stored(text.to_owned(), text);
            assert_stored(Name(text.into()), text);
        }
        assert_stored(IpAddr::from([127, 0, 0, 1]), "127.0.0.1");
        assert_stored(i64::MIN, "-9223372036854775808");
        assert_stored(u128::MAX, "340282366920938463463374607431768211455");
    }

    #[test]
    fn a_type_that_holds_more_than_text_keeps_its_cases_apart() {
        assert_stored(Some("null".to_owned()), "\"null\"");
        assert_stored(None::<String>, "null");
        assert_stored(Value::from("1"), "\"1\"");
        assert_stored(Value::from(1), "1");
    }

    #[test]
    fn bytes_that_are_not_utf8_are_no_string() {
        assert_eq!(
            (Codec::<String>::for_type().decode)(&Bytes::from_static(b"\xff")),
            None
        );
    }
}
