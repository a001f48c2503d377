package io.tallybox.client;

import com.google.protobuf.ByteString;
import io.tallybox.v1.DelRequest;
import io.tallybox.v1.MGetRequest;
import io.tallybox.v1.MGetResponse;
import java.util.Collection;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;

/** Reads and encodes typed values. */
record Entries<T>(Transport transport, Codec<T> codec) {
  Map<String, T> read(Collection<String> keys) {
    var request = MGetRequest.newBuilder().addAllKeys(keys).build();
    var reply = transport.call(request, MGetResponse.class);
    Map<String, T> values = new LinkedHashMap<>();
    for (int i = 0; i < request.getKeysCount(); i++) {
      if (reply.getResults(i).getFound()) {
        decode(request.getKeys(i), reply.getResults(i).getValue(), values);
      }
    }
    return values;
  }

  ByteString encode(T value) {
    return ByteString.copyFrom(codec.encode().apply(Objects.requireNonNull(value, "value")));
  }

  /** Adds an entry to the values, or else removes it from Tallybox unless it has changed. */
  boolean decode(String key, ByteString stored, Map<String, T> values) {
    try {
      values.put(key, codec.decode().apply(stored.toByteArray()));
      return true;
    } catch (RuntimeException undecodable) {
      // The cause is not logged, because it would quote the value.
      Transport.LOGGER.log(
          System.Logger.Level.WARNING, "removing the entry {0}, which does not decode", key);
      var removal = DelRequest.newBuilder().addKeys(key).setIfValue(stored).build();
      transport.tidy("could not remove the entry", List.of(removal), transport.timeout).join();
      return false;
    }
  }
}
