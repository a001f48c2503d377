package io.tallybox.client;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.UncheckedIOException;
import java.nio.ByteBuffer;
import java.nio.charset.CharacterCodingException;
import java.time.temporal.Temporal;
import java.util.UUID;
import java.util.function.Function;
import tools.jackson.databind.JavaType;
import tools.jackson.databind.MapperFeature;
import tools.jackson.databind.ObjectMapper;
import tools.jackson.databind.json.JsonMapper;

/** How a {@link Cache} stores its values. {@code decode} throws if the bytes are not a T. */
public record Codec<T>(Function<T, byte[]> encode, Function<byte[], T> decode) {
  /** Stores text and bytes as they are, and the rest as JSON, as every Tallybox client does. */
  public static <T> Codec<T> of(Class<T> type) {
    if (type == byte[].class) {
      return new Codec<>(byte[].class::cast, type::cast);
    }
    if (type == String.class) {
      return new Codec<>(
          value -> ((String) value).getBytes(UTF_8), stored -> type.cast(text(stored)));
    }
    if (type == UUID.class || Temporal.class.isAssignableFrom(type)) {
      return new Codec<>(
          value -> Json.MAPPER.convertValue(value, String.class).getBytes(UTF_8),
          stored -> Json.MAPPER.convertValue(text(stored), type));
    }
    return json(Json.MAPPER, Json.MAPPER.constructType(type));
  }

  /** JSON by a mapper of your own, or of a generic type. */
  public static <T> Codec<T> json(ObjectMapper mapper, JavaType type) {
    return new Codec<>(
        mapper.writerFor(type)::writeValueAsBytes, mapper.readerFor(type)::readValue);
  }

  private static String text(byte[] stored) {
    try {
      return UTF_8.newDecoder().decode(ByteBuffer.wrap(stored)).toString();
    } catch (CharacterCodingException malformed) {
      throw new UncheckedIOException(malformed);
    }
  }

  /** Jackson is slow to load, so that waits until JSON is needed. */
  private static final class Json {
    static final ObjectMapper MAPPER =
        JsonMapper.builder().disable(MapperFeature.ALLOW_COERCION_OF_SCALARS).build();
  }
}
