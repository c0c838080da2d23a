import org.apache.avro.Schema;
import org.apache.avro.SchemaBuilder;
import org.apache.avro.generic.GenericRecord;
import org.apache.avro.generic.GenericRecordBuilder;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.Path;
import org.apache.parquet.avro.AvroParquetReader;
import org.apache.parquet.avro.AvroParquetWriter;
import org.apache.parquet.hadoop.util.HadoopInputFile;
import org.apache.parquet.io.LocalOutputFile;

/** `write FILE` writes ids 0 to 9 with parquet-avro. `read FILE...` prints each record as a line of JSON. */
public class AvroFiles {
    public static void main(String[] arguments) throws Exception {
        for (int index = 1; index < arguments.length; index++) {
            if (arguments[0].equals("write")) {
                writeRecords(arguments[index]);
            } else {
                printRecords(arguments[index]);
            }
        }
    }

    static void writeRecords(String path) throws Exception {
        Schema schema =
                SchemaBuilder.record("Row").fields().requiredLong("id").optionalDouble("a").requiredDouble("b").endRecord();
        var file = new LocalOutputFile(java.nio.file.Path.of(path));
        try (var writer = AvroParquetWriter.<GenericRecord>builder(file).withSchema(schema).build()) {
            for (long id = 0; id < 10; id++) {
                Double a = id == 9 ? null : Double.valueOf(id % 7);
                writer.write(new GenericRecordBuilder(schema).set("id", id).set("a", a).set("b", id % 11.0).build());
            }
        }
    }

    static void printRecords(String path) throws Exception {
        var file = HadoopInputFile.fromPath(new Path(path), new Configuration());
        try (var reader = AvroParquetReader.<GenericRecord>builder(file).build()) {
            for (GenericRecord record = reader.read(); record != null; record = reader.read()) {
                System.out.println(record);
            }
        }
    }
}
